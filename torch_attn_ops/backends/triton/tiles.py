"""Tile sizes. They come from a table because autotuning cannot run inside a CUDA graph capture."""

from typing import NamedTuple

import torch

from ...meta.call import Call
from ...meta.device import Capabilities


class Tiles(NamedTuple):
    queries: int
    keys: int  # when quantized, a divisor of KEY_BLOCK
    warps: int
    stages: int
    values: int = 256  # the most channels of V that one program sums; several share out a wider V
    holds_queries: bool = True  # or else loads them again for each key tile, a part at a time. Only when exact.
    registers: int | None = None  # a limit for each thread, which lets one more program share a multiprocessor


# Both tables are by the operands of Q·K and of P·V, then by the largest head size that the tiles serve.
# "fp32 values" are converted to 16 bits as they are loaded.
HOPPER = {
    "16 bits": {
        64: Tiles(64, 128, 4, 2),
        128: Tiles(64, 64, 4, 3),
        256: Tiles(128, 64, 8, 2),
        576: Tiles(64, 32, 4, 2),
    },
    "fp32": {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 576: Tiles(64, 32, 4, 2, 128, False)},
    "codes, 16-bit values": {
        64: Tiles(64, 128, 4, 3),
        128: Tiles(64, 128, 4, 2),
        256: Tiles(128, 64, 8, 3),
        576: Tiles(64, 64, 4, 2, 192),
    },
    "codes, fp32 values": {128: Tiles(64, 64, 4, 2), 576: Tiles(64, 32, 4, 2, 192)},
    "codes, FP8 values": {128: Tiles(64, 128, 4, 3), 256: Tiles(64, 64, 4, 3), 576: Tiles(64, 64, 4, 2, 192)},
}

# Sized for the 99 KB of shared memory of sm86, sm89 and sm120.
OTHER_CARDS = {
    "16 bits": {
        64: Tiles(128, 64, 4, 3),
        128: Tiles(128, 64, 8, 2),
        256: Tiles(64, 32, 4, 2),
        576: Tiles(64, 32, 4, 2, 256, False),
    },
    "fp32": {64: Tiles(64, 32, 4, 2), 128: Tiles(32, 32, 4, 2), 576: Tiles(32, 32, 4, 2, 128, False)},
    "codes, 16-bit values": {
        64: Tiles(128, 64, 4, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(64, 32, 4, 2),
        576: Tiles(64, 32, 4, 2, 128),
    },
    "codes, fp32 values": {128: Tiles(64, 32, 4, 2), 576: Tiles(64, 32, 4, 1, 128)},
    "codes, FP8 values": {
        64: Tiles(128, 64, 4, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(64, 32, 4, 2),
        576: Tiles(64, 32, 4, 2, 128),
    },
}


def has_hoppers_tiles(device: Capabilities) -> bool:
    return device.arch in (90, None)  # the interpreter runs what Hopper does


def operands(call: Call) -> str:
    if call.fp8_values:
        return "codes, FP8 values"
    if call.precision == "exact":
        return "fp32" if call.dtype == torch.float32 else "16 bits"
    return "codes, fp32 values" if call.dtype == torch.float32 else "codes, 16-bit values"


def forward_tiles(call: Call, device: Capabilities, tile_of_bias: bool) -> Tiles:
    """`tile_of_bias` says that an additive mask has a value for each score, which takes as many registers again."""
    table = HOPPER if has_hoppers_tiles(device) else OTHER_CARDS
    dim = max(call.head_dim, call.value_dim)
    tiles = next(tiles for largest, tiles in table[operands(call)].items() if dim <= largest)
    if table is OTHER_CARDS and call.dtype == torch.float32 and tiles.queries > 64:
        tiles = tiles._replace(queries=64, warps=4)  # with a negative scale, q takes twice its size in shared memory
    return tiles._replace(keys=max(tiles.keys // 2, 32)) if tile_of_bias else tiles
