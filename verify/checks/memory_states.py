"""What new allocations and guard bands hold in the calls of one case."""

from dataclasses import dataclass

from ...fixtures import Case
from ..spec.declaration import Declaration
from ..worker.call import Setup
from ..worker.guarded_memory import FINITE, NAN, SUBNORMAL, ZERO


@dataclass(frozen=True)
class MemoryStates:
    zeroed: Setup  # the kindest state, in which a kernel fails only for reasons other than memory
    poisoned: list[Setup]  # two patterns: a maximum or a select hides NaN, and a product with zero hides anything else
    plain: Setup  # for checks of other things: memory as it comes, unless the kernel is known to depend on it

    @classmethod
    def of(cls, declaration: Declaration, case: Case) -> "MemoryStates":
        skipped = declaration.skip
        zeroed = Setup(fresh=None if "poison" in skipped and "guards" in skipped else ZERO)
        poisoned = [
            Setup(bands=ZERO if "guards" in skipped else bands, fresh=zeroed.fresh if "poison" in skipped else fresh)
            for bands, fresh in ((NAN, NAN), (SUBNORMAL, FINITE))
        ]
        excused = {*skipped, *(known.check for known in declaration.known if known.applies(case))}
        return cls(zeroed, poisoned, zeroed if excused & {"poison", "guards"} else Setup())
