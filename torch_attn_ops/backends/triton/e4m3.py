"""FP8 e4m3 as plain bytes, because Triton has no such type below sm89. In a kernel, uint8 always means e4m3."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formats import FP8_MAX

NAN_CODE = tl.constexpr(0x7F)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


@triton.jit
def widen(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tile.dtype == tl.uint8:
        # In fp16's fields the bits are worth 2**-8 of the code, subnormal ones too.
        codes = tile.to(tl.int32)
        half = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        result = tl.where((codes & 0x7F) == NAN_CODE, float("nan"), half.to(tl.float32) * 256.0).to(DTYPE)
    elif tile.dtype == tl.float8e4nv:  # straight to bf16, Triton takes a slow instruction for each element
        result = tile.to(tl.float16).to(tl.float32).to(DTYPE)
    else:
        result = tile.to(DTYPE)
    return result


@triton.jit
def narrow(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From fp32, to nearest and ties to even. e4m3 saturates."""
    if DTYPE.is_uint8():
        size = tl.minimum(tl.abs(tile), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # floats near 2**14 are as far apart as these
        codes = tl.where(tile != tile, NAN_CODE, tl.where(size < 2.0**-6, subnormal, normal))
        result = (codes | tile.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
    else:
        result = tile.to(DTYPE)
    return result
