"""Races between CUDA streams. They need a GPU, so they are not in the scorecard."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...verify import kernel
from ..cp.algorithm import Job
from ..cp.collectives import Transfer
from ..cp.ring import MaskedRing
from .catalogue import plant
from .ring import declare_ring
from .state import RACES


class TwoStreams:
    """SwiGLU whose activation runs on a side stream, while the main one widens the values."""

    def __call__(self, x: Tensor) -> Tensor:
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        gate = x.chunk(2, -1)[0].to(torch.float32, copy=True)
        self.fork(main, side)
        with torch.cuda.stream(side):
            activated = torch.nn.functional.silu(gate)
        self.lend(gate, side)
        del gate
        up = x.chunk(2, -1)[1].to(torch.float32, copy=True)
        self.join(main, side)
        activated.record_stream(main)
        return (activated * up).to(x.dtype)

    def fork(self, main: Any, side: Any) -> None:
        side.wait_stream(main)

    def lend(self, x: Tensor, side: Any) -> None:
        x.record_stream(side)

    def join(self, main: Any, side: Any) -> None:
        main.wait_stream(side)


def declare_two_streams(implementation: TwoStreams) -> Callable[..., Any]:
    @kernel("swiglu", devices=["cuda"], backward=False)
    def two_streams(x: Tensor) -> Tensor:
        return implementation(x)

    return two_streams


@plant(RACES, r"lacks side\.wait_stream\(main\)", needs="gpu", using=declare_two_streams)
class SideStreamStartsEarly(TwoStreams):
    """The side stream does not wait for its input."""

    def fork(self, main: Any, side: Any) -> None:
        pass


@plant(RACES, r"lacks main\.wait_stream\(side\)", needs="gpu", using=declare_two_streams)
class SideStreamNotAwaited(TwoStreams):
    """The main stream does not wait for the side stream's result."""

    def join(self, main: Any, side: Any) -> None:
        pass


@plant(RACES, r"lacks record_stream", needs="gpu", using=declare_two_streams)
class FreedWhileInUse(TwoStreams):
    """The side stream's input is freed without record_stream, and the next allocation gets its memory."""

    def lend(self, x: Tensor, side: Any) -> None:
        pass


@plant(RACES, r"being sent is overwritten", needs="gpu", using=declare_ring, devices=["cuda"])
class SendBufferReused(MaskedRing):
    """The buffer of a send is cleared for its next use before the wait."""

    def shift(self, job: Job, tensors: Sequence[Tensor]) -> Transfer:
        transfer = super().shift(job, [x.clone() for x in tensors])
        transfer.sent.zero_()
        return transfer
