"""The built-in kernels, by the names that the command line takes."""

from .allgather import allgather_cp
from .flex import flex_attention
from .sdpa import sdpa_cudnn, sdpa_efficient, sdpa_flash_cpu, sdpa_flash_cuda, sdpa_math
from .tiled import tiled_attention, tiled_varlen_attention
from .varlen import varlen_attn

__all__ = [
    "allgather_cp",
    "flex_attention",
    "sdpa_cudnn",
    "sdpa_efficient",
    "sdpa_flash_cpu",
    "sdpa_flash_cuda",
    "sdpa_math",
    "tiled_attention",
    "tiled_varlen_attention",
    "varlen_attn",
]

# Left out of the quick set: `kernvet check --all` has them.
SLOW = ("flex_attention", "tiled_attention", "tiled_varlen_attention")
