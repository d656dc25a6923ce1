"""The lightning indexer's score, `sum over heads of w * relu(scale * q . k)`, with the variance of its error."""

from torch import Tensor

from ..noise.indexer import HeadSumNoise
from ..noise.rounding import Rounding


class HeadSum:
    """The scores `value [n,K]` of `q [n,H,D]` and `w [n,H]`, over keys `[K,D]` or `[n,K,D]`, all in float64.

    `active [n,H,K]` holds the products after relu.
    """

    def __init__(self, q: Tensor, k: Tensor, w: Tensor, scale: float, rounding: Rounding) -> None:
        products = (q * scale) @ k.mT
        self.active = products.relu()
        self.value = (w[:, None] @ self.active)[:, 0]
        self.noise = HeadSumNoise(q, k, w, scale, products, self.active, self.value, rounding)


def validate_operands(q: Tensor, k: Tensor, w: Tensor) -> None:
    """Raises ValueError unless the shapes and dtypes are those of the indexer."""
    shapes = f"q {list(q.shape)}, k {list(k.shape)}, w {list(w.shape)}"
    if (q.dim(), k.dim(), w.dim()) != (4, 3, 3):
        raise ValueError(f"q, k and w must be [B,Sq,H,D], [B,Sk,D] and [B,Sq,H]; got {shapes}")
    if k.shape[::2] != q.shape[::3] or w.shape != q.shape[:3]:
        raise ValueError(f"k must have q's batch and head size, and w its batch, tokens and heads; got {shapes}")
    if 0 in q.shape[2:]:
        raise ValueError(f"q must have at least one head and one channel; got {shapes}")
    for name, x in (("q", q), ("k", k), ("w", w)):
        if not x.is_floating_point():
            raise ValueError(f"{name} must be floating point; got {x.dtype}")
