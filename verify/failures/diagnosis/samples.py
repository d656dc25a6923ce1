"""Further cases, on which a cause or a piece of advice can turn out to be wrong."""

import itertools
from collections.abc import Callable

from ....fixtures import Case, Space
from ....fixtures.sampling import examples
from ...ranks.many_ranks import is_many
from ...spec.op import Op

_SMALL_WORK = 2**23  # multiply-adds; a reference of this much takes a few hundredths of a second
_DRAWS = 64


def small_cases(op: Op, space: Space, most: int, wanted: Callable[[Case], object] = bool) -> list[Case]:
    """At most `most` cheap cases of `space` that are `wanted`, taken evenly from directed and drawn ones."""
    drawn = itertools.islice(examples(op.family.strategy(space), 0), _DRAWS)
    cases = [*op.family.directed(space, "cpu"), *(case for case in drawn if op.family.admits(space, case))]
    cases = [case for case in cases if not is_many(case.ranks) and wanted(case)]
    cheap = [case for case in cases if op.family.work(case) <= _SMALL_WORK]
    if len(cheap) < most:  # as where the declaration allows only large sizes
        affordable = (case for case in cases if op.policy(case).affords_more_references)
        return sorted(affordable, key=op.family.work)[: max(len(cheap), most // 4)]
    return [cheap[i * len(cheap) // most] for i in range(most)]
