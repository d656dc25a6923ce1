"""Drawing the inputs of large cases before their turn. One generator takes seconds for those of a model."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ...fixtures import Case, Space
from ..spec.op import Op
from ..spec.slot import Tensors
from ..worker.device import memory_free

_SHARE_OF_MEMORY = 1 / 8  # that one case may take, drawn in float32


class Draw(NamedTuple):
    """All that the inputs of a case depend on."""

    op: Op
    case: Case
    space: Space

    def inputs(self) -> Tensors:
        return self.op.family.inputs(self.case, self.space)

    def is_worth_a_thread(self) -> bool:
        fits = 4 * sum(self.op.elements(self.case)[0]) <= _SHARE_OF_MEMORY * memory_free("cpu")
        return self.op.policy(self.case).is_slow_to_draw and fits


class DrawnAhead:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor()
        self._started: list[tuple[Draw, Future[Tensors]]] = []

    def close(self) -> None:
        self._started = []
        self._threads.shutdown(wait=False, cancel_futures=True)

    def expect(self, draws: Sequence[Draw]) -> None:
        """Starts on those of `draws` that are new, and drops all others."""
        self._started = [x for x in self._started if x[0] in draws]
        for draw in draws:
            if self._future(draw) is None and draw.is_worth_a_thread():
                self._started.append((draw, self._threads.submit(draw.inputs)))

    def inputs(self, op: Op, case: Case, space: Space) -> Tensors:
        future = self._future(draw := Draw(op, case, space))
        return future.result() if future else draw.inputs()

    def _future(self, draw: Draw) -> Future[Tensors] | None:
        return next((future for other, future in self._started if other == draw), None)
