"""Cases and checks for more ranks than one machine runs quickly. The cost of a call grows with their square."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable

from ...fixtures import Case, Space
from ..spec.op import Op
from .torchrun.world import current_world

_MOST_IN_FULL = 16
_CASES_TIMES_RANKS = 256
_TOKENS_PER_RANK = 4
_IN_ONE_CALL = ("values", "inputs_intact", "poison", "guards")


def is_many(ranks: int) -> bool:
    """Whether so many ranks are slow here. Under torchrun none are: its ranks have a core or a GPU each."""
    return ranks > _MOST_IN_FULL and current_world() is None


def checks_for_many(names: Iterable[str], runs: Counter[str]) -> list[str]:
    """The checks among `names` that one call serves, and determinism unless it has run already."""
    return [name for name in names if name in _IN_ONE_CALL or (name == "determinism" and not runs[name])]


class ManyRanks:
    """`cases` stand in for the directed ones at the large rank counts of a space, and `rest` has the other counts."""

    def __init__(self, op: Op, space: Space, device: str) -> None:
        self.rest = dataclasses.replace(space, ranks=[n for n in space.ranks if not is_many(n)])
        self.cases: list[Case] = []
        self.notes: list[str] = []
        for ranks in filter(is_many, space.ranks):
            most = max(1, _CASES_TIMES_RANKS // ranks)
            cases = _varied(op, dataclasses.replace(space, ranks=[ranks]), device)[:most]
            self.cases += cases
            self.notes.append(
                f"{ranks} ranks are slow on one machine, so they got {len(cases)} of the fixed cases, and drawn ones "
                f"only if --cases or --seconds asked. Their checks were {', '.join(_IN_ONE_CALL)}, and determinism "
                f"at most once; up to {_MOST_IN_FULL} ranks get every case and check."
            )


def _varied(op: Op, space: Space, device: str) -> list[Case]:
    """The directed cases, with the sets of options taking turns, the largest first."""
    by_options: dict[frozenset[str], list[Case]] = {}
    for case in op.family.directed(space, device):
        by_options.setdefault(frozenset(case.active_options), []).append(case)
    turns = itertools.zip_longest(*(by_options[key] for key in sorted(by_options, key=len, reverse=True)))
    cases = [_lengthened(op, space, case) for turn in turns for case in turn if case]
    return [case.replace(seed=2 * case.seed) for case in cases]  # an odd seed would get a second kind of poison


def _lengthened(op: Op, space: Space, case: Case) -> Case:
    """Lengthens the case until every rank holds real tokens, and not only padding."""
    factor = -(-_TOKENS_PER_RANK * case.ranks // case.sizes[op.token_axes[0]])
    sizes = {axis: factor * case.sizes[axis] for axis in op.token_axes if axis in case.sizes}
    documents = {axis: tuple(factor * n for n in lengths) for axis, lengths in case.documents.items()}
    longer = case.replace(documents=documents, **sizes)
    return longer if not op.family.malformed(longer) and op.family.admits(space, longer) else case
