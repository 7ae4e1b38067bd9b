"""Which key tiles a query tile visits, and which of their scores its sequence's length and the window hide."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...meta.call import Call
from ...meta.symbols import least, most, surely


class Bounds(NamedTuple):
    """One sequence. Query i is aligned with key i + diagonal, and sees those from i + lowest to i + highest."""

    q_len: tl.tensor
    k_len: tl.tensor
    diagonal: tl.tensor
    lowest: tl.tensor
    highest: tl.tensor


class KeyTiles(NamedTuple):
    """Some query sees a key of each tile in [first, end), and every query all those of [first_whole, end_whole)."""

    first: tl.tensor
    first_whole: tl.tensor
    end_whole: tl.tensor
    end: tl.tensor


def window(call: Call) -> tuple[int | None, int, int]:
    """The last three arguments of `bounds_of`."""
    left, right = call.reach
    longest = most(call.q_len, call.k_len)  # no query is this far from a key, and it keeps sums within 32 bits
    left = None if left is None or surely(left >= longest) else least(left, longest)
    return left, longest if right is None else least(right, longest), int(call.align == "bottom_right")


@triton.jit
def bounds_of(
    q_len: tl.tensor, k_len: tl.tensor, left: "tl.tensor | None", right: tl.tensor, bottom_right: tl.tensor
) -> Bounds:
    diagonal = (k_len - q_len) * bottom_right
    lowest = -q_len if left is None else diagonal - left
    return Bounds(q_len, k_len, diagonal, lowest, tl.minimum(diagonal + right, k_len - 1))


@triton.jit
def transposed(bounds: Bounds) -> Bounds:
    """With queries and keys exchanged, so that `key_tiles` gives the query tiles that see a tile of keys."""
    highest = tl.minimum(-bounds.lowest, bounds.q_len - 1)
    return Bounds(bounds.k_len, bounds.q_len, -bounds.diagonal, -bounds.highest, highest)


@triton.jit
def sees_a_key(bounds: Bounds, rows: tl.tensor) -> tl.tensor:
    return (rows < bounds.q_len) & (_first_key(bounds, rows) < _end_key(bounds, rows))


@triton.jit
def _first_key(bounds: Bounds, row: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(row + bounds.lowest, 0), bounds.k_len)


@triton.jit
def _end_key(bounds: Bounds, row: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(row + bounds.highest + 1, 0), bounds.k_len)


@triton.jit
def key_tiles(
    bounds: Bounds, first_row: tl.tensor, rows: tl.tensor, KEYS: tl.constexpr, LEFT: tl.constexpr
) -> KeyTiles:
    """LEFT says whether the window has a left side."""
    last_row = tl.minimum(first_row + rows, bounds.q_len) - 1
    end = tl.where(first_row < bounds.q_len, tl.cdiv(_end_key(bounds, last_row), KEYS), 0)
    end_whole = tl.minimum(_end_key(bounds, first_row) // KEYS, end)
    if LEFT:
        first = tl.minimum(_first_key(bounds, first_row) // KEYS, end_whole)
        first_whole = tl.minimum(tl.cdiv(_first_key(bounds, last_row), KEYS), end_whole)
        tiles = KeyTiles(first, first_whole, end_whole, end)
    else:
        tiles = KeyTiles(0, 0, end_whole, end)
    return tiles


@triton.jit
def hide(scores: tl.tensor, bounds: Bounds, rows: tl.tensor, first_key: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    """`rows` holds the query of each row of the scores."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    seen = columns < (_end_key(bounds, rows) - first_key)[:, None]
    if LEFT:
        seen &= columns >= (_first_key(bounds, rows) - first_key)[:, None]
    return tl.where(seen, scores.to(tl.float32), -float("inf"))
