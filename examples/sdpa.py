import torch.nn.functional as F

from kernvet.verify import kernel


@kernel("attention", layout="bhsd", causal_align="top_left", dtypes=["bfloat16", "float16"])
def sdpa(q, k, v, *, scale, causal):
    return F.scaled_dot_product_attention(q, k, v, scale=scale, is_causal=causal, enable_gqa=True)
