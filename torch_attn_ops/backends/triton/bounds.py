"""Which key tiles a query tile visits, and which of their scores are hidden."""

from typing import NamedTuple

import triton
import triton.language as tl


class Bounds(NamedTuple):
    """One sequence. Query i sees the keys up to i + reach."""

    q_len: tl.tensor
    k_len: tl.tensor
    reach: tl.tensor


@triton.jit
def _keys_seen(bounds: Bounds, row: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(row + bounds.reach + 1, 0), bounds.k_len)


@triton.jit
def key_range(
    bounds: Bounds, first_row: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many key tiles every row of the query tile sees whole, and how many any row sees a part of."""
    last_row = tl.minimum(first_row + QUERIES, bounds.q_len) - 1
    return _keys_seen(bounds, first_row) // KEYS, tl.cdiv(_keys_seen(bounds, last_row), KEYS)


@triton.jit
def hide(scores: tl.tensor, bounds: Bounds, first_row: tl.tensor, first_key: tl.tensor) -> tl.tensor:
    seen = _keys_seen(bounds, first_row + tl.arange(0, scores.shape[0])) - first_key
    return tl.where(tl.arange(0, scores.shape[1])[None, :] < seen[:, None], scores.to(tl.float32), -float("inf"))
