"""Routes the functional collectives, which DTensor and compiled code use, through `Tracer`.

torch implements them in C++, where they go straight to the back end. These implementations replace torch's in a worker.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import Tracer

_NAMESPACE = "_c10d_functional"
# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_libraries: list[torch.library.Library] = []  # a library's registrations last as long as it does


def reroute(tracer: Tracer, device: torch.device) -> None:
    """Registers the methods of `_Operators` as the CPU's and the device's kernels of torch's functional collectives."""
    library, operators = torch.library.Library(_NAMESPACE, "IMPL"), _Operators(tracer)
    _libraries.append(library)
    for name in vars(_Operators):
        if not name.startswith("_") and hasattr(getattr(torch.ops, _NAMESPACE), name):
            for key in {"CPU", torch._C._dispatch_key_for_device(device.type)}:
                library.impl(name, _never_compiled(getattr(operators, name)), key)


def _never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies `torch.compiler.disable`, but only once the compiler is loaded: importing it takes seconds."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))
    return lambda *args, **kwargs: (disabled() if "torch._dynamo" in sys.modules else function)(*args, **kwargs)


def _group(group: Any) -> Any:
    return group if isinstance(group, dist.ProcessGroup) else dist.distributed_c10d._resolve_process_group(group)


def _reduction(name: str) -> Any:
    return getattr(dist.ReduceOp, name.upper())


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class _Operators:
    """The replacements. Each public method has the name and the arguments of one of torch's operators."""

    def __init__(self, tracer: Tracer) -> None:
        self._unwaited = tracer.unwaited

    def _until_waited(self, result: Tensor, work: Any) -> Tensor:
        """Keeps `work` until `wait_tensor` is called on `result`, and returns `result`."""
        self._unwaited[result.untyped_storage()._cdata].append((result, work))
        return result

    def wait_tensor(self, x: Tensor) -> Tensor:
        for _, work in self._unwaited.pop(x.untyped_storage()._cdata, ()):
            work.wait()
        return x

    def all_reduce_(self, x: Tensor, reduction: str, group: Any) -> Tensor:
        return self._until_waited(x, dist.all_reduce(x, _reduction(reduction), _group(group), async_op=True))

    def all_reduce(self, x: Tensor, reduction: str, group: Any) -> Tensor:
        return self.all_reduce_(_copy(x), reduction, group)

    def all_reduce_coalesced_(self, xs: Sequence[Tensor], reduction: str, group: Any) -> list[Tensor]:
        return [self.all_reduce_(x, reduction, group) for x in xs]

    def all_reduce_coalesced(self, xs: Sequence[Tensor], reduction: str, group: Any) -> list[Tensor]:
        return [self.all_reduce(x, reduction, group) for x in xs]

    def all_gather_into_tensor_out(self, x: Tensor, ranks: int, group: Any, *, out: Tensor) -> Tensor:
        return self._until_waited(out, _all_gather(out.view(-1), x.contiguous().view(-1), _group(group), async_op=True))

    def all_gather_into_tensor(self, x: Tensor, ranks: int, group: Any) -> Tensor:
        out = x.new_empty(ranks * x.shape[:1].numel(), *x.shape[1:])
        return self.all_gather_into_tensor_out(x, ranks, group, out=out)

    def all_gather_into_tensor_coalesced(self, xs: Sequence[Tensor], ranks: int, group: Any) -> list[Tensor]:
        return [self.all_gather_into_tensor(x, ranks, group) for x in xs]

    def reduce_scatter_tensor_out(self, x: Tensor, reduction: str, ranks: int, group: Any, *, out: Tensor) -> Tensor:
        work = _reduce_scatter(out, x.contiguous(), _reduction(reduction), _group(group), async_op=True)
        return self._until_waited(out, work)

    def reduce_scatter_tensor(self, x: Tensor, reduction: str, ranks: int, group: Any) -> Tensor:
        return self.reduce_scatter_tensor_out(
            x, reduction, ranks, group, out=x.new_empty(len(x) // ranks, *x.shape[1:])
        )

    def reduce_scatter_tensor_coalesced(
        self, xs: Sequence[Tensor], reduction: str, ranks: int, group: Any
    ) -> list[Tensor]:
        return [self.reduce_scatter_tensor(x, reduction, ranks, group) for x in xs]

    def all_to_all_single(self, x: Tensor, rows_out: list[int], rows_in: list[int], group: Any) -> Tensor:
        out = x.new_empty(sum(rows_out) if rows_out else len(x), *x.shape[1:])
        work = dist.all_to_all_single(out, x.contiguous(), rows_out, rows_in, _group(group), async_op=True)
        return self._until_waited(out, work)

    def broadcast_(self, x: Tensor, source: int, group: Any) -> Tensor:
        return self._until_waited(x, dist.broadcast(x, group=_group(group), async_op=True, group_src=source))

    def broadcast(self, x: Tensor, source: int, group: Any) -> Tensor:
        return self.broadcast_(_copy(x), source, group)

    def isend(self, x: Tensor, target: int, tag: int, group: Any) -> Tensor:
        return self._until_waited(x.new_empty(0), _group(group).send([x], target, tag))

    def irecv(self, x: Tensor, source: int, tag: int, group: Any) -> Tensor:
        return self._until_waited(x, _group(group).recv([x], source, tag))

    def batch_p2p_ops(
        self, names: list[str], peers: list[int], tags: list[int], xs: Sequence[Tensor], group: Any
    ) -> list[Tensor]:
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(getattr(dist, name), x, group=_group(group), tag=tag, group_peer=peer)
                for name, peer, tag, x in zip(names, peers, tags, xs)
            ]
        )
        results = [x.new_empty(0) if name == "isend" else x for name, x in zip(names, xs)]
        # NCCL has one work for the whole batch.
        return list(map(self._until_waited, results, works if len(works) == len(results) else works * len(results)))
