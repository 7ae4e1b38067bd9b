"""How the copy engine cuts a (batch, heads, rows, columns) tensor into the panels of a Tile."""

import functools

from ...jit.tensor_map import TileLayout
from .arguments import Strides


@functools.lru_cache(maxsize=1024)
def tiled(item_bytes: int, shape: tuple[int, ...], strides: Strides, tile: tuple[int, int]) -> TileLayout:
    span = 64 if tile[1] * item_bytes <= 64 else 128
    # The stride of a size of 1 may be anything, also more than the 2^40 bytes that a tensor map takes.
    used = [stride * (size > 1) for size, stride in zip(shape, strides, strict=False)]
    return TileLayout(item_bytes, shape[::-1], used[::-1], (span // item_bytes, tile[0], 1, 1))
