"""Tile sizes. They come from a table because autotuning cannot run inside a CUDA graph capture."""

from typing import NamedTuple

from ...meta.call import Call
from ...meta.device import Capabilities


class Tiles(NamedTuple):
    queries: int
    keys: int  # when quantized, a divisor of KEY_BLOCK
    warps: int
    stages: int


# Both tables are by (precision, head size).
HOPPER = {
    ("exact", 64): Tiles(64, 128, 4, 2),
    ("exact", 128): Tiles(64, 64, 4, 3),
    ("int8", 64): Tiles(64, 128, 4, 3),
    ("int8", 128): Tiles(64, 128, 4, 2),
    ("int8_fp8", 64): Tiles(64, 128, 4, 3),
    ("int8_fp8", 128): Tiles(64, 128, 4, 3),
}

# Sized for the 99 KB of shared memory of sm86, sm89 and sm120.
OTHER_CARDS = {
    ("exact", 64): Tiles(128, 64, 4, 3),
    ("exact", 128): Tiles(128, 64, 8, 2),
    ("int8", 64): Tiles(128, 64, 4, 3),
    ("int8", 128): Tiles(128, 64, 8, 3),
    ("int8_fp8", 64): Tiles(128, 64, 4, 3),
    ("int8_fp8", 128): Tiles(128, 64, 8, 3),
}


def forward_tiles(call: Call, device: Capabilities) -> Tiles:
    table = HOPPER if device.arch in (90, None) else OTHER_CARDS  # the interpreter runs what Hopper does
    return table[call.precision, call.head_dim]
