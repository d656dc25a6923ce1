"""What a check reports. A finding holds data; it is put into words only when it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...fixtures import Case
from ..errors import COMPILING, CallFailed
from ..numerics.locations import describe
from ..numerics.sharding import Sharding
from ..spec.mismatch import Mismatch
from ..spec.slot import Tensors
from ..worker.call import Setup


@dataclass(frozen=True)
class WrongValues:
    """The symptom of results that the pass rule rejects."""

    sharding: Sharding
    mismatches: Sequence[Mismatch]

    def __str__(self) -> str:
        first, *others = self.mismatches
        sentence = describe(self.sharding, first)
        return f"{sentence}; also wrong: {', '.join(other.output for other in others)}" if others else sentence


@dataclass(frozen=True)
class Finding:
    """A check that failed on a case."""

    check: str
    case: Case
    symptom: object  # a record of what was seen, whose `str` is the sentence
    kind: str = "wrong"  # or nonfinite, exception, contract, crash or hang
    output: str | None = None
    when: str = ""  # the condition under which it was seen, such as "in a second backward"
    cause: str = ""
    declaration: str = ""  # that would make the failure go away
    mix_up: str = ""  # the sentence of the op's mix-up that reproduces all the results
    results: Tensors = field(default_factory=dict)
    setup: Setup | None = None  # of the one call that shows it

    @classmethod
    def of_failed_call(cls, check: str, case: Case, error: CallFailed, **details: Any) -> "Finding":
        return cls(check, case, error.with_traceback(None), error.kind, error.output, **details)

    @classmethod
    def of_wrong_values(cls, check: str, case: Case, wrong: WrongValues, **details: Any) -> "Finding":
        first = wrong.mismatches[0]
        return cls(check, case, wrong, "wrong" if first.finite else "nonfinite", first.output, **details)

    @property
    def mismatches(self) -> Sequence[Mismatch]:
        return self.symptom.mismatches if isinstance(self.symptom, WrongValues) else ()

    @property
    def failed_call(self) -> CallFailed | None:
        return self.symptom if isinstance(self.symptom, CallFailed) else None

    @property
    def ends_workers(self) -> bool:
        """Whether new processes must be started after it."""
        return self.kind in ("crash", "hang") or bool(self.failed_call and self.failed_call.context_lost)

    @property
    def is_slow_to_repeat(self) -> bool:
        """Whether each further attempt would take minutes: on a huge case, or in a compiler that ran out of time."""
        return bool(self.case.period or (self.failed_call and self.failed_call.error_type == COMPILING))

    def sentence(self) -> str:
        return f"{self.when}, {self.symptom}" if self.when else str(self.symptom)
