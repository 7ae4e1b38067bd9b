"""The backward's tile sizes.

Here `Tiles.values` is the most channels of each gradient that one program sums, and `holds_queries` is about the
program's own tile, of queries or of keys.
"""

from typing import NamedTuple

import torch

from ....meta.call import Call
from ....meta.device import Capabilities
from ..tiles import Tiles


class Pair(NamedTuple):
    for_keys: Tiles
    for_queries: Tiles


ROW_TILES = Tiles(64, 64, 4, 1)

_WIDE = Pair(Tiles(32, 64, 4, 1, 128, False), Tiles(64, 32, 4, 1, 256, False))
_FP32 = Pair(Tiles(32, 32, 4, 1, 128, False), Tiles(32, 32, 4, 1, 128, False))

# By the operands, then by the largest head size that the tiles serve.
HOPPER = {
    "16 bits": {
        64: Pair(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3, registers=168)),
        128: Pair(Tiles(64, 64, 4, 2), Tiles(128, 64, 8, 3)),
        256: Pair(Tiles(32, 128, 8, 2, 128), Tiles(128, 32, 8, 2)),
        576: _WIDE,
    },
    "fp32": {576: _FP32},
    "codes": {128: Pair(Tiles(32, 64, 4, 2), Tiles(64, 64, 4, 2)), 576: _WIDE},
}

# Sized for the 99 KB of shared memory of sm86, sm89 and sm120.
OTHER_CARDS = {
    "16 bits": {
        64: Pair(Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2)),
        128: Pair(Tiles(32, 64, 4, 2), Tiles(64, 32, 4, 2)),
        576: _WIDE,
    },
    "fp32": {576: _FP32},
    "codes": {128: Pair(Tiles(32, 64, 4, 1), Tiles(64, 32, 4, 1)), 576: _WIDE},
}


def backward_tiles(call: Call, device: Capabilities, crowded: bool) -> Pair:
    """`crowded` says that each score comes with more than its gradient, which leaves registers for fewer of them."""
    table = HOPPER if device.arch in (90, None) else OTHER_CARDS  # the interpreter runs what Hopper does
    operands = "codes" if call.precision == "fp8" else "fp32" if call.dtype == torch.float32 else "16 bits"
    dim = max(call.head_dim, call.value_dim)
    pair = next(pair for largest, pair in table[operands].items() if dim <= largest)
    return pair._replace(for_keys=pair.for_keys._replace(queries=32)) if crowded and dim > 64 else pair
