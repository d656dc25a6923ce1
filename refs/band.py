"""Which keys a query may see under `causal` and `window`."""

from dataclasses import dataclass

import torch
from torch import Tensor

ALIGNMENTS = ("bottom_right", "top_left")


@dataclass(frozen=True)
class Band:
    """Query i sees the keys from `i + low` to `i + high`, both included, that exist."""

    q_len: int
    kv_len: int
    low: int
    high: int
    diagonal: int = 0  # the key that query 0 lines up with

    @classmethod
    def of(cls, q_len: int, kv_len: int, causal: bool, window: tuple[int, int] | None, causal_align: str) -> "Band":
        """Returns the band of attention's options, or raises ValueError for bad ones."""
        if causal_align not in ALIGNMENTS:
            raise ValueError(f"causal_align={causal_align!r} must be one of {ALIGNMENTS}")
        if window is not None and (len(window) != 2 or min(window) < -1):
            raise ValueError(f"window={window!r} must be (left, right), each a distance or -1 for unbounded")
        diagonal = kv_len - q_len if causal_align == "bottom_right" else 0
        left, right = window or (-1, -1)
        right = 0 if causal else right
        low, high = -q_len if left < 0 else diagonal - left, kv_len if right < 0 else diagonal + right
        return cls(q_len, kv_len, low, high, diagonal)

    def keys(self, rows: slice) -> slice:
        """Returns the keys that any of `rows` sees."""
        start = min(max(rows.start + self.low, 0), self.kv_len)
        return slice(start, max(start, min(rows.stop + self.high, self.kv_len)))

    def visible(self, rows: slice, keys: slice, device: torch.device | str = "cpu") -> Tensor:
        """Returns which of `keys` each of `rows` sees, as a boolean matrix."""
        shift = rows.start - keys.start
        block = torch.ones(rows.stop - rows.start, keys.stop - keys.start, dtype=torch.bool, device=device)
        return block.tril_(shift + self.high).triu_(shift + self.low)

    def distance(self, rows: slice, keys: slice, device: torch.device | str = "cpu") -> Tensor:
        """Returns how far each of `keys` is from the position of each of `rows`."""
        positions = torch.arange(rows.start, rows.stop, device=device)[:, None] + self.diagonal
        return (positions - torch.arange(keys.start, keys.stop, device=device)).abs()

    @property
    def has_empty_rows(self) -> bool:
        return self.q_len > 0 and (self.kv_len == 0 or self.high < 0 or self.q_len - 1 + self.low >= self.kv_len)
