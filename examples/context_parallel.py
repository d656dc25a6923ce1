"""The simplest context parallelism: every rank gathers all keys and attends with its own queries."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from kernvet.verify import kernel


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, share, group):
        ctx.group = group
        shares = [torch.empty_like(share) for _ in range(group.size())]
        dist.all_gather(shares, share, group=group)
        return torch.cat(shares, 2)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=ctx.group)
        return grad.chunk(ctx.group.size(), 2)[ctx.group.rank()], None


@kernel("attention", partition="contiguous", layout="bhsd", contiguous=True)
def gathered(q, k, v, *, group, scale, causal):
    keys, values = (Gather.apply(x.float().contiguous(), group) for x in (k, v))
    visible = torch.ones(q.shape[2], keys.shape[2], dtype=torch.bool, device=q.device)
    visible = visible.tril(group.rank() * q.shape[2]) if causal else visible
    return F.scaled_dot_product_attention(q.float(), keys, values, visible, scale=scale, enable_gqa=True).to(q.dtype)
