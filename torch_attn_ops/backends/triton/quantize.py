"""K and V into their quantized forms, in two passes.

A head's keys are cut into chunks. The first pass writes each chunk's statistics. In the second, every program reduces
all of its head's, in one fixed order, and then converts its own chunk.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.quantized import QuantizedKeys, QuantizedValues, empty_keys, empty_values, key_blocks
from .formats import (
    FP8_MAX,
    KEY_BLOCK,
    SMALLEST_RANGE,
    hadamard,
    in_key_order,
    int8_scale,
    nan_unless_finite,
    round_to_int8,
)
from .launch import launch
from .memory import Head, Strided, load_tile, strided

MAX_CHUNKS = tl.constexpr(32)
SIZES = ("kv_heads", "k_len", "chunks", "chunk_blocks")


class Chunk(NamedTuple):
    """One program's work."""

    head: Head
    flat_head: tl.tensor  # batch * kv_heads + head, in 64 bits
    k_len: tl.tensor
    first_block: tl.tensor
    end_block: tl.tensor


def quantize(call: Call, device: Capabilities, k: Tensor, v: Tensor) -> tuple[QuantizedKeys, QuantizedValues | None]:
    """k and v are in the call's layout. V is quantized only for int8_fp8."""
    keys = empty_keys(call.key_extent, call.head_dim)
    values = empty_values(call.key_extent, call.value_dim) if call.precision == "int8_fp8" else None
    blocks = key_blocks(call.k_len)
    chunk_blocks = -(-blocks // MAX_CHUNKS.value)
    chunks = -(-blocks // chunk_blocks)
    programs = call.batch * call.kv_heads * chunks
    # For each chunk: its part of K's mean, then V's lowest and highest values.
    statistics = k.new_empty((programs, 3, call.head_dim), dtype=torch.float32)
    inputs = strided(call.heads_first(k)), None if values is None else strided(call.heads_first(v))
    sizes = call.kv_heads, call.k_len, chunks, chunk_blocks, call.head_dim
    launch(measure_chunks, device, programs, *inputs, statistics, *sizes, num_warps=8)
    launch(quantize_chunks, device, programs, *inputs, statistics, keys, values, *sizes, num_warps=8, num_stages=2)
    return keys, values


@triton.jit
def _own_chunk(kv_heads: tl.tensor, k_len: tl.tensor, chunks: tl.tensor, chunk_blocks: tl.tensor) -> Chunk:
    flat_head = tl.program_id(0) // chunks
    first_block = tl.program_id(0) % chunks * chunk_blocks
    end_block = tl.minimum(first_block + chunk_blocks, tl.cdiv(k_len, KEY_BLOCK))
    return Chunk(
        Head(flat_head // kv_heads, flat_head % kv_heads), flat_head.to(tl.int64), k_len, first_block, end_block
    )


@triton.jit
def _load_block(tensor: Strided, chunk: Chunk, block: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The block's rows, and a column that says which of them exist."""
    first = block * KEY_BLOCK
    exists = (first + tl.arange(0, KEY_BLOCK) < chunk.k_len)[:, None]
    return load_tile(tensor, chunk.head, first, chunk.k_len, KEY_BLOCK, DIM), exists


@triton.jit(do_not_specialize=SIZES)
def measure_chunks(
    k: Strided,
    v: "Strided | None",
    statistics: tl.tensor,
    kv_heads: tl.tensor,
    k_len: tl.tensor,
    chunks: tl.tensor,
    chunk_blocks: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    chunk = _own_chunk(kv_heads, k_len, chunks, chunk_blocks)
    share = 1.0 / k_len  # applied to each key, since a plain sum of bf16 keys could overflow
    mean = tl.zeros((DIM,), tl.float32)
    low = tl.full((DIM,), float("inf"), tl.float32)
    high = -low
    for block in range(chunk.first_block, chunk.end_block):
        tile, exists = _load_block(k, chunk, block, DIM)
        mean += tl.sum(tile.to(tl.float32) * share, 0)
        if v is not None:
            tile, exists = _load_block(v, chunk, block, DIM)
            low = tl.minimum(low, tl.min(tl.where(exists, tile.to(tl.float32), float("inf")), 0))
            high = tl.maximum(high, tl.max(tl.where(exists, tile.to(tl.float32), -float("inf")), 0))
    own = statistics + tl.program_id(0).to(tl.int64) * (3 * DIM) + tl.arange(0, DIM)
    tl.store(own, mean)
    if v is not None:
        tl.store(own + DIM, low)
        tl.store(own + 2 * DIM, high)


@triton.jit(do_not_specialize=SIZES)
def quantize_chunks(
    k: Strided,
    v: "Strided | None",
    statistics: tl.tensor,
    keys: QuantizedKeys,
    values: "QuantizedValues | None",
    kv_heads: tl.tensor,
    k_len: tl.tensor,
    chunks: tl.tensor,
    chunk_blocks: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    chunk = _own_chunk(kv_heads, k_len, chunks, chunk_blocks)
    index = tl.arange(0, MAX_CHUNKS)[:, None]
    parts = statistics + (chunk.flat_head * chunks + index) * (3 * DIM) + tl.arange(0, DIM)[None, :]
    _write_keys(k, keys, chunk, tl.sum(tl.load(parts, index < chunks, other=0.0), 0), DIM)
    if v is not None:
        low = tl.min(tl.load(parts + DIM, index < chunks, other=float("inf")), 0)
        high = tl.max(tl.load(parts + 2 * DIM, index < chunks, other=-float("inf")), 0)
        _write_values(v, values, chunk, low, high, DIM)


@triton.jit
def _write_keys(k: Strided, keys: QuantizedKeys, chunk: Chunk, mean: tl.tensor, DIM: tl.constexpr) -> None:
    if chunk.first_block == 0:
        tl.store(keys.mean + chunk.flat_head * DIM + tl.arange(0, DIM), mean)
    # k - mean would not be exact in 16 bits, so the tensor cores rotate k as it is, and the mean is rotated apart.
    matrix = hadamard(tl.arange(0, DIM))
    rotated_mean = tl.sum(mean[:, None] * matrix, 0)
    fault = tl.sum(nan_unless_finite(mean))
    within = tl.arange(0, KEY_BLOCK)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    for block in range(chunk.first_block, chunk.end_block):
        tile, exists = _load_block(k, chunk, block, DIM)
        rotated = tl.where(exists, tl.dot(tile, matrix.to(tile.dtype)) - rotated_mean[None, :], 0.0)
        scale, multiplier = int8_scale(tl.max(tl.max(tl.abs(rotated), 1)), DIM)
        flat_block = chunk.flat_head * tl.cdiv(chunk.k_len, KEY_BLOCK) + block
        tl.store(keys.data + flat_block * (KEY_BLOCK * DIM) + within, round_to_int8(rotated, multiplier))
        tl.store(keys.scale + flat_block, scale + fault)


@triton.jit
def _write_values(
    v: Strided, values: QuantizedValues, chunk: Chunk, low: tl.tensor, high: tl.tensor, DIM: tl.constexpr
) -> None:
    center = tl.minimum(tl.maximum(low, 0.0), high)
    largest = tl.maximum(tl.maximum(high - center, center - low), SMALLEST_RANGE)
    if chunk.first_block == 0:
        channels = chunk.flat_head * DIM + tl.arange(0, DIM)
        tl.store(values.center + channels, center)
        tl.store(values.scale + channels, largest / FP8_MAX)
    multiplier = FP8_MAX.value / largest
    within = tl.arange(0, DIM)[:, None] * KEY_BLOCK + tl.arange(0, KEY_BLOCK)[None, :]
    for block in range(chunk.first_block, chunk.end_block):
        tile, exists = _load_block(v, chunk, block, DIM)
        scaled = tl.where(exists, (tile.to(tl.float32) - center[None, :]) * multiplier[None, :], 0.0)
        flat_block = chunk.flat_head * tl.cdiv(chunk.k_len, KEY_BLOCK) + block
        tl.store(values.data + flat_block * (DIM * KEY_BLOCK) + within, in_key_order(scaled.to(tl.float8e4nv).T))
