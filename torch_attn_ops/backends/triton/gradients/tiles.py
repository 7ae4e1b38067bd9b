"""The backward's tile sizes.

Here `Tiles.values` is the most channels of each gradient that one program sums, and `holds_queries` is about the
program's own tile, of queries or of keys.
"""

from typing import NamedTuple

import torch

from ....meta.call import Call
from ....meta.device import Capabilities
from ..tiles import Tiles, has_hoppers_tiles


class Pair(NamedTuple):
    for_keys: Tiles
    for_queries: Tiles


ROW_TILES = Tiles(64, 64, 4, 1)

_WIDE = Pair(Tiles(32, 64, 4, 2, 128, False), Tiles(64, 32, 4, 2, 256, False))

# By the operands, then by the largest head size that the tiles serve. A "crowded" step has a mask, dropout or a term,
# which take registers and shared memory of their own.
HOPPER = {
    "16 bits": {
        64: Pair(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3, registers=168)),
        128: Pair(Tiles(64, 64, 4, 2), Tiles(128, 64, 8, 3)),
        256: Pair(Tiles(32, 128, 8, 2, 128), Tiles(128, 32, 8, 2)),
        576: _WIDE,
    },
    "16 bits, crowded": {
        64: Pair(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
        128: Pair(Tiles(32, 64, 4, 3), Tiles(128, 64, 8, 3)),
        256: Pair(Tiles(32, 64, 4, 2, 128), Tiles(64, 32, 4, 2)),
        576: _WIDE,
    },
    "fp32": {576: Pair(Tiles(64, 32, 4, 1, 128, False), Tiles(64, 32, 4, 1, 128, False))},
    "codes": {128: Pair(Tiles(32, 64, 4, 2), Tiles(64, 64, 4, 2)), 576: _WIDE},
}

# Sized for the 99 KB of shared memory of sm86, sm89 and sm120.
_SMALL = {
    64: Pair(Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2)),
    128: Pair(Tiles(32, 64, 4, 2), Tiles(64, 32, 4, 2)),
    576: _WIDE,
}
OTHER_CARDS = {
    "16 bits": _SMALL,
    "16 bits, crowded": _SMALL,
    "fp32": {576: Pair(Tiles(32, 32, 4, 1, 128, False), Tiles(32, 32, 4, 1, 128, False))},
    "codes": {128: Pair(Tiles(32, 64, 4, 2), Tiles(64, 32, 4, 2)), 576: _WIDE},
}


def _operands(call: Call) -> str:
    if call.precision == "fp8":
        return "codes"
    if call.dtype == torch.float32:
        return "fp32"
    crowded = call.softcap or call.dropout_p or call.options & {"attn_mask", "alibi_slopes"}
    return "16 bits, crowded" if crowded else "16 bits"


def backward_tiles(call: Call, device: Capabilities) -> Pair:
    table = HOPPER if has_hoppers_tiles(device) else OTHER_CARDS
    dim = max(call.head_dim, call.value_dim)
    return next(pair for largest, pair in table[_operands(call)].items() if dim <= largest)
