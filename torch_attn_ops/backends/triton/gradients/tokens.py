"""Loads a tile of queries or of keys. A weight of 0 does not stop a NaN, so those that do not count are never read."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..memory import Channels, Head, Stream, load_tile
from ..queries import Parts
from ..rows import load_rows, starts_of


class Tokens(NamedTuple):
    head: Head
    first: tl.tensor
    offsets: tl.tensor  # 0, 1, 2 and so on
    wanted: Any  # which of them count; None if all do, and only then may the tensor be a descriptor


@triton.jit
def load_part(
    tensor: "Stream", tokens: Tokens, column: tl.tensor, cut: Channels, CODES: tl.constexpr = False
) -> tl.tensor:
    """Rows of CODES are stored with their padding."""
    SIZE: tl.constexpr = cut.PARTS * cut.WIDTH if CODES else cut.SIZE
    head = tokens.head
    if tokens.wanted is None:
        tile = load_tile(tensor, head, tokens.first, None, tokens.offsets.shape[0], column, cut.WIDTH, SIZE)
    else:
        starts = starts_of(tensor, head.batch, head.index, head.start + tokens.first + tokens.offsets)
        tile = load_rows(starts, tokens.wanted, column, cut.WIDTH, SIZE)
    return tile


@triton.jit
def load_parts(tensor: "Stream", tokens: Tokens, cut: Channels, CODES: tl.constexpr = False) -> Parts:
    parts: Parts = ()
    for part in tl.static_range(cut.PARTS):
        parts += (load_part(tensor, tokens, part * cut.WIDTH, cut, CODES),)
    return parts
