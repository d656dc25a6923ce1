"""From whole tensors to each rank's share and back. Without a partition, one rank has it all."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.space import offsets_of
from ...refs import real_positions
from ..errors import BrokenContract
from ..spec.declaration import PARTITIONS, Declaration
from ..spec.slot import GRAD_OUT, Tensors
from .spans import spans


class Sharding:
    """How the tensors of one case are padded and split among its ranks."""

    def __init__(self, declaration: Declaration, case: Case, inputs: Tensors) -> None:
        self.op, self.partition, self.case, self.inputs = declaration.op, declaration.partition, case, inputs
        self.padding, self._partition_inputs = declaration.padding, declaration.partition_inputs
        self._combine = declaration.combine
        if self.padding:
            tokens = self.op.token_axes[0]
            self.lengths = case.documents.get(tokens, (case.sizes[tokens],))
            self.offsets = self.padding.offsets(self.lengths, case.ranks)
            self.real = real_positions(offsets_of(self.lengths), self.offsets)

    def local(self, rank: int) -> Tensors:
        """The inputs of one rank."""
        if not self.padding:
            return self.inputs
        tokens, share = self._tokens(rank), {}
        for name, x in self.inputs.items():
            x, axes = self._padded(name), self._token_axes(name, x)
            share[name] = x.index_select(axes[0], tokens) if axes and not self.op.slot(name).replicated else x
        return share | {"seqlens": torch.tensor(self.lengths, dtype=torch.int32)}

    def assemble(self, shares: Sequence[Tensors]) -> Tensors:
        """Whole results without their padding. Replicated ones are combined as the kernel declares."""
        if not self.padding:
            return shares[0]
        whole = {}
        for name in dict.fromkeys(name for share in shares for name in share):
            if absent := [rank for rank, share in enumerate(shares) if name not in share]:
                raise BrokenContract(
                    "missing", f"{name} is missing on rank {absent[0]}, though other ranks return it", name
                )
            parts = [share[name] for share in shares]
            if self.op.slot(name).replicated:
                whole[name] = self._combined(torch.stack(parts).double(), self._combine[name])
                for axis in self._token_axes(name, self.inputs.get(self.op.gradients.get(name, name))):
                    whole[name] = whole[name].index_select(axis, self.real)
            else:
                axis, *others = self._token_axes(name, None)
                whole[name] = self.joined(parts, axis)
                if name in self.op.gradients and self.gradient_scale != 1:
                    whole[name] = whole[name].double() / self.gradient_scale
                for other in others:
                    whole[name] = whole[name].index_select(other, self.real)
        return whole

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """The real tokens, in order, of a tensor that the ranks share out along `axis`."""
        return torch.cat(list(parts), axis).index_select(axis, self._gathered_row)

    @property
    def gradient_scale(self) -> int:
        """Where the ranks' losses or gradients are averaged, a token's gradient is that many times too large."""
        averaged = any(self._combine.get(name) == "mean" for name in (self.op.main_output, *self.op.gradients))
        return self.case.ranks if averaged and self.op.slot(self.op.main_output).replicated else 1

    def _combined(self, copies: Tensor, way: str) -> Tensor:
        if way != "synced":
            return copies.sum(0) if way == "sum" else copies.mean(0)
        # Each rank has it whole. The elements come from the ranks in turn, so that no rank goes unjudged.
        turns = (torch.arange(copies[0].numel(), device=copies.device) + self.case.seed) % len(copies)
        return copies.gather(0, turns.view_as(copies[:1]))[0]

    @functools.cached_property
    def owners(self) -> Tensor:
        """The rank of each real token."""
        return torch.arange(self.case.ranks).repeat_interleave(torch.tensor(self.share_sizes))[self._gathered_row]

    @property
    def padded_extents(self) -> dict[str, int]:
        padded = dict.fromkeys(self.op.token_axes, self.offsets[-1]) if self.padding else {}
        return self.op.extents(self.case) | padded

    @property
    def share_sizes(self) -> list[int]:
        return [len(tokens) for tokens in self._shares] if self.padding else []

    def validate(self) -> None:
        """Raises `BrokenContract` unless the partition hands out every token exactly once."""
        if not self.padding:
            return
        held, total = torch.cat(self._shares), self.offsets[-1]
        about = f"the partition of offsets {self.offsets} with ranks={self.case.ranks}"
        if len(outside := held[(held < 0) | (held >= total)]):
            raise BrokenContract("position", f"{about} returns position {int(outside[0])}, outside 0..{total - 1}")
        counts = torch.bincount(held, minlength=total)
        for verb, marked in (("loses", counts == 0), ("repeats", counts > 1)):
            if marked.any():
                raise BrokenContract(verb, f"{about} {verb} {spans(marked, ('token', 'tokens'))}")

    @functools.cached_property
    def _shares(self) -> list[Tensor]:
        return [self._tokens(rank) for rank in range(self.case.ranks)]

    @functools.cached_property
    def _gathered_row(self) -> Tensor:
        """Where each real token is once the shares are laid end to end."""
        return torch.cat(self._shares).argsort()[self.real]

    def _tokens(self, rank: int) -> Tensor:
        if not callable(self.partition):
            return PARTITIONS[str(self.partition)](self.offsets, self.case.ranks, rank)
        partition: Callable[..., object] = self.partition
        extra = {name: self._padded(name) if name in self.inputs else None for name in self._partition_inputs}
        try:
            tokens = partition(torch.tensor(self.offsets, dtype=torch.int32), self.case.ranks, rank, **extra)
            return torch.as_tensor(tokens, dtype=torch.int64, device="cpu").flatten()
        except Exception as error:
            arguments = f"({self.offsets}, {self.case.ranks}, {rank})"
            raise BrokenContract("partition", f"partition{arguments} raised {type(error).__name__}: {error}") from error

    def _token_axes(self, name: str, x: Tensor | None) -> list[int]:
        """The token axes of a tensor, without those along which a replicated one broadcasts."""
        slot = self.op.slot(name)
        axes = [axis for axis, size in enumerate(slot.axes) if size in self.op.token_axes]
        return [axis for axis in axes if x is None or not slot.replicated or x.shape[axis] > 1]

    def _padded(self, name: str) -> Tensor:
        x, slot = self.inputs[name], self.op.slot(name)
        if slot.offsets_of:
            return torch.tensor(self.offsets, dtype=x.dtype)
        for axis in self._token_axes(name, x) if self.offsets[-1] > len(self.real) else ():
            shape = (*x.shape[:axis], self.offsets[-1], *x.shape[axis + 1 :])
            if slot.filler is not None:
                filling = torch.full(shape, slot.filler, dtype=x.dtype)
            elif name.startswith(GRAD_OUT) or not x.is_floating_point():
                filling = torch.full(shape, not name.startswith(GRAD_OUT), dtype=x.dtype)
            else:
                filling = torch.randn(shape, generator=torch.Generator().manual_seed(self.case.seed + axis)).to(x.dtype)
            x = filling.index_copy_(axis, self.real, x)
        return x
