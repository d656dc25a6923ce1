"""A transformer block under context parallelism, against itself on one rank: kernvet check examples/layer.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from kernvet.verify import Input, layer

WIDTH, HEADS = 32, 2


class Gather(torch.autograd.Function):
    """All ranks' tokens, rank after rank. Every rank uses them, so their gradients are summed."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group, parts = group, [x.new_empty(x.shape) for _ in range(group.size())]
        dist.all_gather(parts, x.contiguous(), group)
        return torch.cat(parts, 1)

    @staticmethod
    def backward(ctx, grad):
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total.chunk(ctx.group.size(), 1)[ctx.group.rank()], None


class Attention(nn.Module):
    """Causal attention that gathers the keys of all ranks, and masks them by their positions."""

    def __init__(self, group):
        super().__init__()
        self.group, self.qkv, self.out = group, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def gathered(self, x):
        return x if self.group is None else Gather.apply(x, self.group)

    def forward(self, x, positions):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        visible = positions[:, None, :, None] >= self.gathered(positions)[:, None, None, :]
        heads = (each.transpose(1, 2) for each in (q, self.gathered(k), self.gathered(v)))
        return self.out(F.scaled_dot_product_attention(*heads, visible).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(group)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH, eps=1e-6), nn.Linear(WIDTH, 48), nn.SiLU(), nn.Linear(48, WIDTH))

    def forward(self, x, positions):
        x = x + self.attention(self.norm(x), positions)
        return x + self.mlp(x)


@layer(
    inputs={"x": f"batch tokens {WIDTH}", "positions": Input("batch tokens", positions_of="tokens")},
    outputs={"y": f"batch tokens {WIDTH}"},
    split="tokens",
    partition="zigzag",
)
def block(group):
    return Block(group)
