"""What the harness does differently for a case that is slow or that fills memory."""

from dataclasses import dataclass

_QUICK_WORK = 2**28  # multiply-adds; a reference of this much takes about a second on one core
_GIGABYTES_OF_RESULTS = 2**28  # elements, each with a float64 value and sigma
_SLOW_TO_DRAW = 2**24  # elements of results, most of which are as large as an input
_MOST_TIME_FACTOR = 10


@dataclass(frozen=True)
class SizePolicy:
    """Of one case. `Op.policy` makes it."""

    work: int
    result_elements: int  # that the reference computes

    @property
    def affords_more_references(self) -> bool:
        """Whether to compute the reference again and again: for siblings, fitted options and earlier cases."""
        return self.work <= _QUICK_WORK

    @property
    def affords_mix_ups_on_cpu(self) -> bool:
        """Whether a diagnosis may compute a reference for every mix-up, even without a GPU."""
        return self.work <= 4 * _QUICK_WORK

    @property
    def affords_every_run(self) -> bool:
        """Whether a saved failure runs at the start of every check. That of a model-sized case may not have shrunk."""
        return self.work <= 16 * _QUICK_WORK

    @property
    def time_factor(self) -> float:
        """How many times the usual time limit a call gets."""
        return max(1, min(_MOST_TIME_FACTOR, self.work / _QUICK_WORK))

    @property
    def frees_memory(self) -> bool:
        """Whether cached memory is handed back before the case, and the workers' copies of its inputs after it."""
        return self.work > _QUICK_WORK

    @property
    def is_slow_to_draw(self) -> bool:
        """Whether the inputs are better sent to a worker than drawn there a second time."""
        return self.result_elements >= _SLOW_TO_DRAW

    @property
    def held_alone(self) -> bool:
        """Whether nothing of another case is kept meanwhile, which also rules out checks that need a second case."""
        return self.result_elements >= _GIGABYTES_OF_RESULTS

    @property
    def gets_many_repeats(self) -> bool:
        """Whether the case fills a GPU, so that races may show, and is still cheap enough to repeat often."""
        return self.work > _QUICK_WORK and not self.held_alone
