"""The rotary's arithmetic on a tile, for the kernels that stage, append and turn."""

from typing import NamedTuple

import triton
import triton.language as tl

from .e4m3 import widen
from .memory import Strided


class Rotary(NamedTuple):
    cos: Strided
    sin: Strided
    PAIRS: tl.constexpr
    INTERLEAVED: tl.constexpr
    INVERSE: tl.constexpr = tl.constexpr(False)


@triton.jit
def partner_of(columns: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    return (columns + PAIRS) % (2 * PAIRS)


@triton.jit
def load_partners(starts: tl.tensor, exists: tl.tensor, columns: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """Unless pairs are interleaved, a channel's partner may lie in another part, so it is loaded again."""
    return widen(tl.load(starts + partner_of(columns, PAIRS), exists & (columns < 2 * PAIRS), other=0.0), tl.float32)


@triton.jit
def turned(
    tile: tl.tensor,
    partners: "tl.tensor | None",
    rotary: Rotary,
    cos_rows: tl.tensor,
    sin_rows: tl.tensor,
    exists: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """An fp32 tile after the rotary. Interleaved pairs come without `partners`.

    `cos_rows` and `sin_rows` are columns of pointers to each row's angles.
    """
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    columns = tl.arange(0, WIDTH)[None, :] + column
    if rotary.INTERLEAVED:
        pairs = tl.arange(0, WIDTH // 2)[None, :] + column // 2
        wanted = exists & (pairs < rotary.PAIRS)
    else:
        pairs, wanted = columns % rotary.PAIRS, exists & (columns < 2 * rotary.PAIRS)
    cos = widen(tl.load(cos_rows + pairs, wanted, other=0.0), tl.float32)
    sin = widen(tl.load(sin_rows + pairs, wanted, other=0.0), tl.float32)
    if rotary.INVERSE:
        sin = -sin
    if partners is None:
        a, b = tile.reshape(ROWS, WIDTH // 2, 2).split()
        result = tl.join(a * cos - b * sin, a * sin + b * cos).reshape(ROWS, WIDTH)
    else:
        result = tile * cos + tl.where(columns < rotary.PAIRS, -partners, partners) * sin
    return tl.where(columns < 2 * rotary.PAIRS, result, tile)
