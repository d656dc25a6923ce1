"""From whole tensors to each rank's share and back. Without a partition, one rank has it all."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.space import offsets_of
from ...refs import real_positions
from ..errors import BrokenContract
from ..spec.declaration import PARTITIONS, Declaration
from ..spec.slot import GRAD_OUT, Tensors
from .compare import same_bits
from .spans import spans

_TOKENS = ("token", "tokens")


class Sharding:
    """How the tensors of one case are padded and split among its ranks. Shared tokens are on every rank."""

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
        shared = self._shared[tokens]
        if GRAD_OUT in share and shared.any() and self.gradient_way == "sum" and not self.op.slot(GRAD_OUT).replicated:
            # The ranks' gradients are added up, so a token's incoming gradient must enter on one rank alone.
            elsewhere = (shared & (self._turns(tokens) != rank)).nonzero()[:, 0]
            share[GRAD_OUT] = share[GRAD_OUT].index_fill(self._token_axes(GRAD_OUT, None)[0], elsewhere, 0)
        return share | {"seqlens": torch.tensor(self.lengths, dtype=torch.int32), "shared_tokens": shared}

    def versions(self, shares: Sequence[Tensors]) -> Iterator[Tensors]:
        """What `assemble` returns, and then what it returns for each rank whose copies differ from those."""
        yield (usual := self.assemble(shares))
        for rank in self.ranks_with_copies[1:]:
            other = self.assemble(shares, rank)
            if not all(same_bits(x, usual[name]) for name, x in other.items()):
                yield other

    def assemble(self, shares: Sequence[Tensors], rank: int | None = None) -> Tensors:
        """Whole results without their padding. Of what each rank must have whole, they hold the copy of `rank`."""
        if not self.padding:
            return shares[0]
        whole, rank = {}, self.ranks_with_copies[0] if rank is None else rank
        for name in dict.fromkeys(name for share in shares for name in share):
            if absent := [rank for rank, share in enumerate(shares) if name not in share]:
                raise BrokenContract(
                    "missing", f"{name} is missing on rank {absent[0]}, though other ranks return it", name
                )
            parts = [share[name] for share in shares]
            if self.op.slot(name).replicated:
                whole[name] = _combined(parts, self._combine[name], rank)
                for axis in self._token_axes(name, self.inputs.get(self.op.gradients.get(name, name))):
                    whole[name] = whole[name].index_select(axis, self.real)
            else:
                axis, *others = self._token_axes(name, None)
                whole[name] = self.joined(parts, axis, self._combine.get(name, "synced"), rank)
                if name in self.op.gradients and self.gradient_scale != 1:
                    whole[name] = whole[name].double() / self.gradient_scale
                for other in others:
                    whole[name] = whole[name].index_select(other, self.real)
        return whole

    def joined(self, parts: Sequence[Tensor], axis: int, way: str = "synced", rank: int = 0) -> Tensor:
        """The real tokens, in order, of a tensor that the ranks share out along `axis`. `way` combines shared ones."""
        gathered, rows = torch.cat(list(parts), axis), self._gathered_rows
        whole = gathered.index_select(axis, rows[rank])
        if way == "synced" or not self.shared.any():
            return whole
        combined = _combined([gathered.index_select(axis, x) for x in rows[:, self.shared]], way, rank)
        combined *= self.gradient_scale if way == "mean" else 1  # to the scale of the other tokens
        return whole.index_copy_(axis, self.shared.nonzero()[:, 0], combined.to(whole.dtype))

    @functools.cached_property
    def shared(self) -> Tensor:
        """For each real token, whether every rank holds it. Empty without a partition."""
        return self._shared[self.real] if self.padding else torch.zeros(0, dtype=torch.bool)

    def added_up(self, names: Iterable[str]) -> Tensors:
        """For the split results among `names` in which `joined` adds copies, a mask of those that broadcasts."""
        return {
            name: self.shared.view(-1, *[1] * (len(self.op.slot(name).axes) - 1 - self._token_axes(name, None)[0]))
            for name in (names if self.shared.any() else ())
            if self._combine.get(name, "synced") != "synced" and not self.op.slot(name).replicated
        }

    @property
    def ranks_with_copies(self) -> list[int]:
        """The ranks whose copies must each be right. The first stands for all in probes, and follows the seed."""
        ranks, synced = self.case.ranks, "synced" in self._combine.values()
        return [(self.case.seed + n) % ranks for n in range(ranks if synced or self.shared.any() else 1)]

    @property
    def gradient_way(self) -> str:
        """How the copies of a shared token's gradient make the whole, where `combine` cannot name that gradient."""
        ways = (way for name, way in self._combine.items() if way != "sum" and not self.op.slot(name).replicated)
        return next(ways, "sum")

    @property
    def gradient_scale(self) -> int:
        """Where the ranks' losses or gradients are averaged, a token's gradient is that many times too large."""
        averaged = any(self._combine.get(name) == "mean" for name in (self.op.main_output, *self.op.gradients))
        return self.case.ranks if averaged and self.op.slot(self.op.main_output).replicated else 1

    @functools.cached_property
    def owners(self) -> Tensor:
        """The rank of each real token. Shared tokens count towards the ranks in turn."""
        holders = torch.arange(self.case.ranks).repeat_interleave(torch.tensor(self.share_sizes))
        return holders[self._gathered_rows[0]].where(~self.shared, self._turns(self.real))

    @property
    def padded_extents(self) -> dict[str, int]:
        padded = dict.fromkeys(self.op.token_axes, self.offsets[-1]) if self.padding else {}
        return self.op.extents(self.case) | padded

    @property
    def share_sizes(self) -> list[int]:
        return [len(tokens) for tokens in self._shares] if self.padding else []

    def validate(self) -> None:
        """Raises `BrokenContract` unless the partition gives each token once to one rank, or once to every rank."""
        if not self.padding:
            return
        held, total = torch.cat(self._shares), self.offsets[-1]
        about = f"the partition of offsets {self.offsets} with ranks={self.case.ranks}"
        if len(outside := held[(held < 0) | (held >= total)]):
            raise BrokenContract("position", f"{about} returns position {int(outside[0])}, outside 0..{total - 1}")
        counts = torch.bincount(held, minlength=total)
        if (lost := counts == 0).any():
            raise BrokenContract("loses", f"{about} loses {spans(lost, _TOKENS)}")
        for rank, tokens in enumerate(self._shares):
            if (twice := torch.bincount(tokens, minlength=total) > 1).any():
                raise BrokenContract("repeats", f"{about} repeats {spans(twice, _TOKENS)} on rank {rank}")
        if (partly := (counts > 1) & (counts < self.case.ranks)).any():
            token = int(partly.nonzero()[0])
            holders = spans(torch.tensor([token in tokens for tokens in self._shares]), ("rank", "ranks"))
            raise BrokenContract(
                "repeats",
                f"{about} repeats {spans(partly, _TOKENS)} on some ranks only: token {token} is on {holders}. "
                "A token belongs to one rank or to all",
            )

    @functools.cached_property
    def _shares(self) -> list[Tensor]:
        return [self._tokens(rank) for rank in range(self.case.ranks)]

    @functools.cached_property
    def _shared(self) -> Tensor:
        """`shared` with the padding. Two ranks tell it, which spares each worker the partitions of all the others."""
        positions = torch.arange(self.offsets[-1])
        if self.case.ranks == 1 or not callable(self.partition):
            return torch.zeros_like(positions, dtype=torch.bool)
        return torch.isin(positions, self._tokens(0)) & torch.isin(positions, self._tokens(1))

    def _turns(self, positions: Tensor) -> Tensor:
        return (positions + self.case.seed) % self.case.ranks

    @functools.cached_property
    def _gathered_rows(self) -> Tensor:
        """Where each real token is once the shares are laid end to end; by rank, for the copies of shared tokens."""
        held, order = torch.cat(self._shares).sort(stable=True)
        first = torch.searchsorted(held, self.real)
        if not self.shared.any():
            return order[first].expand(self.case.ranks, -1)
        return order[first + torch.arange(self.case.ranks)[:, None] * self.shared]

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


def _combined(copies: Sequence[Tensor], way: str, rank: int) -> Tensor:
    if way == "synced":
        return copies[rank].double()
    stacked = torch.stack(list(copies)).double()
    return stacked.sum(0) if way == "sum" else stacked.mean(0)
