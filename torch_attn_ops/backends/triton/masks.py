"""attn_mask as the kernels read it, and its effect on a tile of scores.

A tile is hidden (all False or -inf), clear (all True or 0) or mixed. For each query tile `mask_survey` lists the key
tiles that are not hidden, in one row of int32: element 2t counts the listed tiles before tile t, and element 2n + 1
is the n-th of them, as twice its index, plus 1 if it is mixed. All query tiles share the row of a key mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .bounds import Bounds
from .memory import Head, Strided, row_pointers


class Elements(NamedTuple):
    """A `Strided` whose last stride need not be 1."""

    base: Any
    batch_stride: int
    head_stride: int
    row_stride: int
    key_stride: int


class Mask(NamedTuple):
    """Strides are 0 where it broadcasts."""

    elements: Elements  # a key mask's are fp32, padded to whole tiles, and if it was bool their `ceiling`
    lists: Strided  # a row for each query tile


@triton.jit
def ceiling(flags: tl.tensor) -> tl.tensor:
    """+inf for a byte of 1 and -inf for 0. A comparison would leave Triton to move predicates between threads."""
    return (tl.cast(flags, tl.int32) << 31 ^ -0x800000).to(tl.float32, bitcast=True)


@triton.jit
def load_elements(
    mask: Mask,
    head: Head,
    first_row: tl.tensor,
    q_len: tl.tensor,
    ROWS: tl.constexpr,
    first_key: tl.tensor,
    k_len: "tl.tensor | None",
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the mask, and which of its elements exist. A `k_len` of None promises that all of its keys do."""
    inside = (first_row + tl.arange(0, ROWS) < q_len)[:, None]
    if k_len is not None:
        inside &= (first_key + tl.arange(0, KEYS) < k_len)[None, :]
    rows = row_pointers(mask.elements, head, first_row, ROWS) + first_key.to(tl.int64) * mask.elements.key_stride
    keys = tl.arange(0, KEYS).to(tl.int64)[None, :]
    return tl.load(rows + keys * mask.elements.key_stride, inside, other=0), inside


@triton.jit
def list_of(mask: Mask, head: Head, q_tile: tl.tensor) -> tl.tensor:
    lists = mask.lists
    offset = head.batch.to(tl.int64) * lists.batch_stride + head.index.to(tl.int64) * lists.head_stride
    return lists.base + offset + q_tile.to(tl.int64) * lists.row_stride


@triton.jit
def listed_before(listing: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return tl.load(listing + 2 * tile)


@triton.jit
def listed_tile(listing: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The n-th entry. It may be read one past the list's start, to be thrown away."""
    return tl.load(listing + 2 * tl.maximum(n, 0) + 1)


@triton.jit
def key_bias(mask: Mask, head: Head, first_key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """A key mask's tile, as one row."""
    return tl.load(row_pointers(mask.elements, head, 0, 1) + first_key + tl.arange(0, KEYS)[None, :])


@triton.jit
def mask_tile(
    mask: Mask,
    head: Head,
    bounds: Bounds,
    first_row: tl.tensor,
    first_key: tl.tensor,
    mixed: "tl.tensor | None",
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WHOLE: tl.constexpr = True,
) -> tl.tensor:
    """Any other mask's tile, unless it is clear. WHOLE promises that one whose class is given has all of its keys."""
    if mixed is None:
        tile = load_elements(mask, head, first_row, bounds.q_len, QUERIES, first_key, bounds.k_len, KEYS)[0]
    elif mixed:
        tile = load_elements(
            mask, head, first_row, bounds.q_len, QUERIES, first_key, None if WHOLE else bounds.k_len, KEYS
        )[0]
    else:
        tile = tl.zeros((QUERIES, KEYS), mask.elements.base.dtype.element_ty)
    return tile


@triton.jit
def apply_mask(scores: tl.tensor, tile: tl.tensor, mixed: "tl.tensor | None", ADDITIVE: tl.constexpr) -> tl.tensor:
    masked = scores.to(tl.float32)
    if mixed is None or mixed:
        if ADDITIVE:
            masked += tile.to(tl.float32)
        else:  # the minimum passes over a NaN, which then stays hidden, or else is +inf and spoils its row as before
            masked = tl.minimum(masked, ceiling(tile) if tile.dtype == tl.uint8 else tile)
    return masked
