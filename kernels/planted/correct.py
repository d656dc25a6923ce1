"""Correct kernels, each declared with the rounding that it really does. Any complaint about one is a false alarm."""

from .. import styles
from ..cp.ring import MaskedRing
from ..declared.allgather import allgather_cp
from ..declared.sdpa import sdpa_flash_cpu, sdpa_math
from ..declared.tiled import declare, tiled_attention, tiled_varlen_attention
from .catalogue import CORRECT
from .memory import WithScratch, tiled_budget
from .ring import declare_ring

CORRECT |= {
    "tiled_attention": tiled_attention,
    "tiled_varlen_attention": tiled_varlen_attention,
    "sdpa_math": sdpa_math,
    "sdpa_flash_cpu": sdpa_flash_cpu,
    "allgather_cp": allgather_cp,
    "correct_ring": declare_ring(MaskedRing(), deterministic=True),
    "correct_scratch": declare(WithScratch(), memory=tiled_budget),
    "correct_scaled_q": declare(styles.ScaledQ(), rounds=["scaled_q"]),
    "correct_narrow_scores": declare(styles.NarrowScores(), rounds=["scores"]),
    "correct_coarse_exp": declare(styles.CoarseExp(), rounds=["coarse_exp"]),
    "correct_per_head": declare(styles.PerHeadPartials(), rounds=["partials"]),
    "correct_narrow_accumulator": declare(styles.NarrowAccumulator(), rounds=["running"]),
    "correct_narrow_lse": declare(styles.NarrowLse(), rounds=["lse"]),
    "correct_tf32": declare(styles.Tf32(), rounds=["tf32"]),
    "correct_eager": declare(styles.Eager(), rounds=["scaled_q", "scores", "partials"]),
}
