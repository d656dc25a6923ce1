"""What steers `fuzz`: a case that takes a new path through the kernel is kept and varied."""

import dataclasses
from collections.abc import Iterator

from ...fixtures import Case, Space
from ...fixtures.family import Family
from ...fixtures.search.constants import constants_of
from ...fixtures.search.corpus import Corpus
from ..checks.examine import Outcome
from ..checks.trial import Trial
from ..errors import CallFailed, Unsupported
from ..ranks.many_ranks import is_many
from ..report.model import Detail
from ..worker.paths import record_path


class Guide:
    """Paths are recorded in a call of their own, so that no judged call runs under a tracer or a profiler."""

    def __init__(self, family: Family, space: Space, seed: int) -> None:
        self.corpus = Corpus(family, space, seed)
        self._failed: str | None = None  # how a recording did

    def follow(self, trial: Trial, outcome: Outcome) -> None:
        """Records the path of a case that passed."""
        case = trial.case
        known = {finding.check for _, finding in outcome.known}
        if self._failed or case.period or is_many(case.ranks) or "values" in known:
            return
        strided = "strides" in outcome.ran and not trial.declaration.known_bug(case, "strides")
        setup = dataclasses.replace(trial.memory.zeroed, strided=strided)
        try:
            paths = trial.ask(record_path, setup=setup, may_compile=True)
        except Unsupported:
            return
        except CallFailed as error:
            self._failed = f"{error.sentence('the kernel raised ')}, on {case}"
            return
        steps = {step: numbers for path in paths for step, numbers in path.items()}
        self.corpus.add(case, steps, constants_of(trial.declaration.function))

    def variations(self, drawn: Case) -> Iterator[Case]:
        """Yields what to run after a drawn case: one variation of a kept case, if there is one."""
        if case := self.corpus.variation(drawn):
            yield case

    def notes(self) -> Iterator[str]:
        corpus = self.corpus
        if self._failed:
            yield f"Paths were no longer recorded after a call failed under the tracer: {self._failed}."
        if corpus.hits:
            yield Detail(
                f"Paths: {len(corpus.hits):,} lines and device kernels were reached. Cases kept for them: "
                f"{len(corpus):,}, with {corpus.varied:,} variations."
            )
