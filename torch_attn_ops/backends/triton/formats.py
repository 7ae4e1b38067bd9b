"""The rotation, rounding and key order of meta/quantized.py, as device functions."""

import triton
import triton.language as tl

from ...meta import quantized
from .products import bf16_terms

KEY_BLOCK = tl.constexpr(quantized.KEY_BLOCK)
INT8_MAX = tl.constexpr(quantized.INT8_MAX)
FP8_MAX = tl.constexpr(quantized.FP8_MAX)
SMALLEST_RANGE = tl.constexpr(quantized.SMALLEST_RANGE)

# The magnitude of `hadamard`'s entries. It is exact in 16 bits, as dim ** -0.5 is not, and so small that the
# difference of two rotated rows cannot overflow.
ENTRY = tl.constexpr(2.0**-8)


@triton.jit
def hadamard(columns: tl.tensor) -> tl.tensor:
    """A multiple of `rotation`, in fp32, with its columns in the given order."""
    row = tl.arange(0, columns.shape[0])[:, None]
    bits = (row & columns[None, :]) ^ (row & (row >> 1) & 0b10101)
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return tl.where((bits & 1) == 0, ENTRY, -ENTRY)


@triton.jit
def rotate(tile: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """tile @ matrix, for a `hadamard` matrix, with no rounding of the tile."""
    if tile.dtype == tl.float32:
        high, middle, low = bf16_terms(tile)
        narrow = matrix.to(tl.bfloat16)
        rotated = tl.dot(high, narrow, tl.dot(middle, narrow, tl.dot(low, narrow)))
    else:
        rotated = tl.dot(tile, matrix.to(tile.dtype))
    return rotated


@triton.jit
def rotate_vector(vector: tl.tensor) -> tl.tensor:
    return tl.sum(vector[:, None] * hadamard(tl.arange(0, vector.shape[0])), 0)


@triton.jit
def code_scale(largest: tl.tensor, WIDTH: tl.constexpr, CODES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From the largest magnitude in products with `hadamard`: their scale, and what to multiply them by to round."""
    GAIN: tl.constexpr = ENTRY * WIDTH**0.5
    CODE_MAX: tl.constexpr = INT8_MAX if CODES.is_int8() else FP8_MAX
    largest = tl.maximum(largest, SMALLEST_RANGE * GAIN, propagate_nan=tl.PropagateNan.ALL)
    return largest * (1 / (GAIN * CODE_MAX)), tl.full((), CODE_MAX, tl.float32) / largest


@triton.jit
def to_codes(tile: tl.tensor, multiplier: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    if CODES.is_int8():
        # Floats near 1.5 * 2**23 are 1 apart, so the sum rounds to nearest and leaves the integer in its low bits.
        codes = tl.fma(tile, multiplier, 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        codes = (tile * multiplier).to(CODES)
    return codes


@triton.jit
def in_key_order(tile: tl.tensor) -> tl.tensor:
    """Puts each 16 columns in KEY_ORDER."""
    ROWS: tl.constexpr = tile.shape[0]
    KEYS: tl.constexpr = tile.shape[1]
    return tile.reshape(ROWS, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, KEYS)


@triton.jit
def key_slots(COLUMNS: tl.constexpr) -> tl.tensor:
    """Where `in_key_order` puts each column."""
    column = tl.arange(0, COLUMNS)
    return (column & ~0b1110) | (column & 0b0110) << 1 | (column & 0b1000) >> 2


@triton.jit
def nan_unless_finite(number: tl.tensor) -> tl.tensor:
    """Zero or NaN. INT8 has no NaN and maxima pass over it, so a scale has to carry it to the output."""
    return number * 0.0
