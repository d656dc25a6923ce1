"""Correct kernels, each declared with the rounding that it really does. Any complaint about one is a false alarm."""

from .. import styles
from ..declared.allgather import allgather_cp
from ..declared.sdpa import sdpa_flash_cpu, sdpa_math
from ..declared.tiled import declare, tiled_attention, tiled_varlen_attention
from .catalogue import CORRECT
from .memory import WithScratch, tiled_budget
from .ring import Ring, declare_ring

CORRECT |= {
    "tiled_attention": tiled_attention,
    "tiled_varlen_attention": tiled_varlen_attention,
    "sdpa_math": sdpa_math,
    "sdpa_flash_cpu": sdpa_flash_cpu,
    "allgather_cp": allgather_cp,
    "honest_ring": declare_ring(Ring(), deterministic=True),
    "honest_scratch": declare(WithScratch(), memory=tiled_budget),
    "honest_scaled_q": declare(styles.ScaledQ(), rounds=["scaled_q"]),
    "honest_narrow_scores": declare(styles.NarrowScores(), rounds=["scores"]),
    "honest_coarse_exp": declare(styles.CoarseExp(), rounds=["coarse_exp"]),
    "honest_per_head": declare(styles.PerHeadPartials(), rounds=["partials"]),
    "honest_narrow_accumulator": declare(styles.NarrowAccumulator(), rounds=["running"]),
    "honest_narrow_lse": declare(styles.NarrowLse(), rounds=["lse"]),
    "honest_tf32": declare(styles.Tf32(), rounds=["tf32"]),
    "honest_eager": declare(styles.Eager(), rounds=["scaled_q", "scores", "partials"]),
}
