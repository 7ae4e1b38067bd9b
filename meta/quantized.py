"""The quantized forms of K and V, which every back end writes and reads alike.

Q and K are both multiplied by one orthonormal matrix, `rotation`, which leaves their products as they are and spreads
a large channel over the others. Q then gets one INT8 scale a row, inside the attention kernel. Rounding is to nearest.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .call import Call

KEY_BLOCK = 128  # keys that share a scale; both forms are padded with zeros to whole blocks
INT8_MAX = 127.0
FP8_MAX = 448.0
SMALLEST_RANGE = 1e-30  # a range is taken to be at least this, so that its inverse is finite

# Slot s of every 16 holds the value of key KEY_ORDER[s]. A thread's scores come out of the tensor cores for keys
# 2t, 2t+1, 2t+8 and 2t+9, and go back in as FP8 operands 4t to 4t+3: with V in this order they need no shuffle.
KEY_ORDER = (0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15)


class QuantizedKeys(NamedTuple):
    """(k - mean) @ rotation is about data * scale."""

    data: Tensor  # int8 (B, Hkv, blocks * KEY_BLOCK, D)
    scale: Tensor  # fp32 (B, Hkv, blocks): the block's largest magnitude / INT8_MAX
    mean: Tensor  # fp32 (B, Hkv, D), not rotated


class QuantizedValues(NamedTuple):
    """v is about data * scale + center.

    A channel's center is the point of its range that is nearest to zero, so it is zero unless all values share a
    sign. Unlike the mean it makes no value larger, and so never harms a head whose sink token has a small value.
    """

    data: Tensor  # float8_e4m3fn (B, Hkv, blocks, Dv, KEY_BLOCK): each block transposed, its keys in KEY_ORDER
    scale: Tensor  # fp32 (B, Hkv, Dv): the channel's largest |v - center| / FP8_MAX
    center: Tensor  # fp32 (B, Hkv, Dv)


def key_blocks(length: int) -> int:
    return -(-length // KEY_BLOCK)


def empty_keys(call: Call) -> QuantizedKeys:
    heads, blocks = (call.batch, call.kv_heads), key_blocks(call.k_len)
    return QuantizedKeys(
        torch.empty((*heads, blocks * KEY_BLOCK, call.head_dim), dtype=torch.int8, device=call.device),
        torch.empty((*heads, blocks), dtype=torch.float32, device=call.device),
        torch.empty((*heads, call.head_dim), dtype=torch.float32, device=call.device),
    )


def empty_values(call: Call) -> QuantizedValues:
    heads, blocks = (call.batch, call.kv_heads), key_blocks(call.k_len)
    return QuantizedValues(
        torch.empty((*heads, blocks, call.value_dim, KEY_BLOCK), dtype=torch.float8_e4m3fn, device=call.device),
        torch.empty((*heads, call.value_dim), dtype=torch.float32, device=call.device),
        torch.empty((*heads, call.value_dim), dtype=torch.float32, device=call.device),
    )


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
