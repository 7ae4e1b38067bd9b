"""The quantized forms of Q, K and V, which every back end writes and reads alike.

Rows are padded with zeros to their `stored_width`, W. Q and K are then both multiplied by one orthonormal matrix,
`rotation(W)`, which leaves their products as they are and spreads a large channel over the others. Their codes are
INT8, or in the fp8 precision e4m3, with FP8_MAX for INT8_MAX. Rounding is to nearest.

The slots of a sequence's last block that lie past its end hold zeros. Keys that a key mask hides do not count towards
means and ranges, and are stored saturated, or as zero if they are not finite.

Packed sequences share one batch row, in which sequence b's blocks begin at cu_seqlens_k[b] // KEY_BLOCK + b. Means,
and V's scales and centers, keep a row for each sequence. Blocks that no sequence uses may hold anything.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .symbols import cached

FORMAT_VERSION = 1  # users store forms, so a change to the layout needs a new version and a reader for this one
KEY_BLOCK = 128  # keys that share a scale
WIDTH_STEP = 64
INT8_MAX = 127.0
FP8_MAX = 448.0
SMALLEST_RANGE = 1e-30  # a range is taken to be at least this, so that its inverse is finite

# Slot s of every 16 holds the value of key KEY_ORDER[s]. A thread's scores come out of the tensor cores for keys
# 2t, 2t+1, 2t+8 and 2t+9, and go back in as FP8 operands 4t to 4t+3: with V in this order they need no shuffle.
KEY_ORDER = (0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15)


class QuantizedQueries(NamedTuple):
    """q @ rotation is about data * scale. Unless Q was staged, this exists only inside the attention kernel."""

    data: Tensor  # int8 (B, H, Sq, W)
    scale: Tensor  # fp32 (B, H, Sq): the row's largest magnitude / INT8_MAX


class QuantizedKeys(NamedTuple):
    """(k - mean) @ rotation is about data * scale."""

    data: Tensor  # int8 (B, Hkv, blocks * KEY_BLOCK, W)
    scale: Tensor  # fp32 (B, Hkv, blocks): the block's largest magnitude / INT8_MAX
    mean: Tensor  # fp32 (B, Hkv, D), not rotated


class QuantizedValues(NamedTuple):
    """v is about data * scale + center.

    A channel's center is the point of its range that is nearest to zero, so it is zero unless all values share a
    sign. Unlike the mean it makes no value larger, and so never harms a head whose sink token has a small value.
    """

    data: Tensor  # float8_e4m3fn (B, Hkv, blocks, W, KEY_BLOCK): each block transposed, its keys in KEY_ORDER
    scale: Tensor  # fp32 (B, Hkv, Dv): the channel's largest |v - center| / FP8_MAX
    center: Tensor  # fp32 (B, Hkv, Dv)


Form = QuantizedQueries | QuantizedKeys | QuantizedValues
FORMS: dict[str, type[Form]] = {"q": QuantizedQueries, "k": QuantizedKeys, "v": QuantizedValues}
Fields = list[tuple[tuple[int, ...], torch.dtype]]


def key_blocks(length: int) -> int:
    return (length + KEY_BLOCK - 1) // KEY_BLOCK


def stored_width(dim: int) -> int:
    return (dim + WIDTH_STEP - 1) // WIDTH_STEP * WIDTH_STEP


class Extent(NamedTuple):
    """The sizes that a form is allocated for."""

    batch: int
    heads: int
    tokens: int
    device: torch.device
    packed: bool = False  # `tokens` is then the total of all `batch` sequences

    @property
    def blocks(self) -> tuple[int, int, int]:
        """The leading sizes of what a form keeps for each block."""
        if self.packed:
            return 1, self.heads, self.tokens // KEY_BLOCK + self.batch
        return self.batch, self.heads, key_blocks(self.tokens)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(*shape, dtype=dtype, device=self.device)  # torch parses a tuple at twice the cost


def stored_fields(role: str, extent: Extent, dim: int, codes: torch.dtype = torch.int8) -> Fields:
    """The shape and dtype of each field of the form of "q", "k" or "v"."""
    width, channels = stored_width(dim), ((extent.batch, extent.heads, dim), torch.float32)
    if role == "q":
        rows = extent.batch, extent.heads, extent.tokens
        return [((*rows, width), codes), (rows, torch.float32)]
    batch, heads, blocks = extent.blocks
    if role == "k":
        return [((batch, heads, blocks * KEY_BLOCK, width), codes), ((batch, heads, blocks), torch.float32), channels]
    return [((batch, heads, blocks, width, KEY_BLOCK), torch.float8_e4m3fn), channels, channels]


_cached_fields = cached(stored_fields)


def empty_fields(extent: Extent, fields: Fields) -> list[Tensor]:
    return [extent.empty(*shape, dtype=dtype) for shape, dtype in fields]


def empty_keys(extent: Extent, dim: int, codes: torch.dtype = torch.int8) -> QuantizedKeys:
    return QuantizedKeys(*empty_fields(extent, _cached_fields("k", extent, dim, codes)))


def empty_values(extent: Extent, dim: int) -> QuantizedValues:
    return QuantizedValues(*empty_fields(extent, _cached_fields("v", extent, dim)))


def values_by_key(data: Tensor) -> Tensor:
    """A copy of V's codes, laid out as K's are: (B, Hkv, blocks * KEY_BLOCK, W)."""
    slots: Tensor = data.view(torch.uint8).unflatten(-1, (KEY_BLOCK // 16, 4, 2, 2))  # KEY_ORDER swaps the middle two
    return slots.permute(0, 1, 2, 4, 6, 5, 7, 3).contiguous().flatten(2, 6).view(data.dtype)


def rotation(dim: int, device: torch.device) -> Tensor:
    """The fp32 (dim, dim) matrix that multiplies rows of Q and K from the right.

    It is block diagonal, in blocks of the largest power of two up to 128 that divides dim. A block is Sylvester's
    Hadamard matrix with row c negated where c0·c1 + c2·c3 + c4·c5 is odd, c0 being c's lowest bit. Without those
    signs a row whose channels are all alike would be gathered into one channel instead of spread.
    """
    size = min(dim & -dim, 128)
    row = torch.arange(size, device=device)[:, None]
    bits = (row & row.T) ^ (row & (row >> 1) & 0b10101)
    for shift in (4, 2, 1):
        bits = bits ^ (bits >> shift)
    block = (1 - 2 * (bits & 1)).float() * size**-0.5
    return torch.kron(torch.eye(dim // size, dtype=torch.float32, device=device), block)
