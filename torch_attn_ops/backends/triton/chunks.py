"""The two passes that quantize K and V.

A sequence's keys are cut into chunks. The first pass writes each chunk's statistics. In the second, every program
reduces all of its sequence's, in one fixed order, and then converts its own chunk.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .formats import (
    FP8_MAX,
    INT8_MAX,
    KEY_BLOCK,
    SMALLEST_RANGE,
    code_scale,
    hadamard,
    in_key_order,
    nan_unless_finite,
    rotate,
    rotate_vector,
    to_codes,
)
from .launch import writes
from .memory import Head, load_channels, store_channels
from .names import named
from .sequences import Lengths, find_sequence, span_of
from .sources import read_part

MAX_CHUNKS = tl.constexpr(32)
SIZES = ("batch_stride", "head_stride", "batch", "kv_heads", "k_len", "blocks", "slots", "chunk_blocks")

# A chunk's statistics are three rows of channels: its part of K's mean, and V's lowest and highest values.
MEAN, LOW, HIGH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Rows(NamedTuple):
    """K or V, and the form that it becomes. One that is left out has no form."""

    source: Any = None
    form: Any = None
    cut: Any = None
    given_mean: Any = None


class Chunk(NamedTuple):
    """One program's work. Indices that count over all heads are 64-bit."""

    head: Head
    length: tl.tensor  # the sequence's
    first_block: tl.tensor
    end_block: tl.tensor
    leads: tl.tensor  # whether it is its sequence's first, which writes what the form keeps for each channel
    channel_row: tl.tensor  # where that goes
    form_block: tl.tensor  # the sequence's first block in the form
    first_program: tl.tensor  # those of the sequence's chunks
    programs: tl.tensor
    first_share: tl.tensor


@triton.jit
def _own_chunk(lengths: Lengths, sizes: "tuple[tl.tensor, ...]") -> Chunk:
    batch_stride, head_stride, batch, kv_heads, k_len, blocks, slots, chunk_blocks = sizes
    flat_head, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    head = flat_head % kv_heads
    form_block = flat_head.to(tl.int64) * blocks
    if lengths.edges is None:
        sequence, index, programs = flat_head // kv_heads, slot, slots
        span = span_of(lengths, sequence, batch, k_len)
    else:
        step = chunk_blocks * KEY_BLOCK
        sequence = find_sequence(lengths.edges, slot, step, batch, k_len)
        span = span_of(lengths, sequence, batch, k_len)
        index, programs = slot - (span.start // step + sequence), tl.cdiv(span.length, step)
        form_block += span.start // KEY_BLOCK + sequence
    return Chunk(
        Head(span.batch, head, span.start),
        span.length,
        index * chunk_blocks,
        tl.minimum((index + 1) * chunk_blocks, tl.cdiv(span.length, KEY_BLOCK)),
        (index == 0) & (sequence >= 0) & (sequence < batch),
        sequence.to(tl.int64) * kv_heads + head,
        form_block,
        (tl.program_id(0) - index).to(tl.int64),
        programs,
        sequence.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride,
    )


@triton.jit
def _read(rows: Rows, chunk: Chunk, block: tl.tensor, column: tl.tensor) -> tl.tensor:
    return read_part(rows.source, chunk.head, block * KEY_BLOCK, chunk.length, KEY_BLOCK, column, rows.cut)


@triton.jit
def _weights(shares: "tl.tensor | None", chunk: Chunk, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Columns that say which of a block's keys exist and which count, and the weight in the mean of those that do."""
    keys = tl.arange(0, KEY_BLOCK) + block * KEY_BLOCK
    exists = keys < chunk.length
    if shares is None:
        counts, share = exists[:, None], tl.div_rn(1.0, chunk.length.to(tl.float32))
    else:
        share = tl.load(shares + chunk.first_share + keys, exists, other=0.0)[:, None]
        counts = share > 0
    return exists[:, None], counts, share


@writes("statistics")
@triton.jit(do_not_specialize=SIZES, repr=named("statistics", "k", "v"))
def measure_chunks(
    k: Rows,
    v: Rows,
    statistics: tl.tensor,
    lengths: Lengths,
    shares: "tl.tensor | None",
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    batch: tl.tensor,
    kv_heads: tl.tensor,
    k_len: tl.tensor,
    blocks: tl.tensor,
    slots: tl.tensor,
    chunk_blocks: tl.tensor,
    PITCH: tl.constexpr,
) -> None:
    chunk = _own_chunk(lengths, (batch_stride, head_stride, batch, kv_heads, k_len, blocks, slots, chunk_blocks))
    own = statistics + tl.program_id(0).to(tl.int64) * (3 * PITCH)
    if k.form is not None:
        for part in range(k.cut.PARTS):
            mean = tl.zeros((k.cut.WIDTH,), tl.float32)
            for block in range(chunk.first_block, chunk.end_block):
                _, counts, share = _weights(shares, chunk, block)
                tile = _read(k, chunk, block, part * k.cut.WIDTH).to(tl.float32)
                if shares is not None:
                    tile = tl.where(counts, tile, 0.0)
                mean += tl.sum(tile * share, 0)  # weighted first, since a plain sum of keys could overflow
            tl.store(own + MEAN * PITCH + part * k.cut.WIDTH + tl.arange(0, k.cut.WIDTH), mean)
    if v.form is not None:
        for part in range(v.cut.PARTS):
            low = tl.full((v.cut.WIDTH,), float("inf"), tl.float32)
            high = -low
            for block in range(chunk.first_block, chunk.end_block):
                counted = _weights(shares, chunk, block)[1]
                values = _read(v, chunk, block, part * v.cut.WIDTH).to(tl.float32)
                low = tl.minimum(low, tl.min(tl.where(counted, values, float("inf")), 0))
                high = tl.maximum(high, tl.max(tl.where(counted, values, -float("inf")), 0))
            columns = own + part * v.cut.WIDTH + tl.arange(0, v.cut.WIDTH)
            tl.store(columns + LOW * PITCH, low)
            tl.store(columns + HIGH * PITCH, high)


@writes("k.form", "v.form")
@triton.jit(do_not_specialize=SIZES, repr=named("quantize", "k", "v"))
def quantize_chunks(
    k: Rows,
    v: Rows,
    statistics: "tl.tensor | None",
    lengths: Lengths,
    shares: "tl.tensor | None",
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    batch: tl.tensor,
    kv_heads: tl.tensor,
    k_len: tl.tensor,
    blocks: tl.tensor,
    slots: tl.tensor,
    chunk_blocks: tl.tensor,
    PITCH: tl.constexpr,
) -> None:
    chunk = _own_chunk(lengths, (batch_stride, head_stride, batch, kv_heads, k_len, blocks, slots, chunk_blocks))
    if k.form is not None:
        _write_keys(k, chunk, statistics, shares, PITCH)
    if v.form is not None:
        for part in range(v.cut.PARTS):
            _write_values(v, chunk, statistics, shares, part * v.cut.WIDTH, PITCH)


@triton.jit
def _of_all_chunks(
    statistics: tl.tensor, chunk: Chunk, other: tl.constexpr, WIDTH: tl.constexpr, PITCH: tl.constexpr
) -> tl.tensor:
    """The part of a statistic that begins at `statistics` in the first program's, with a row for each chunk."""
    index = tl.arange(0, MAX_CHUNKS)[:, None]
    parts = statistics + (chunk.first_program + index) * (3 * PITCH) + tl.arange(0, WIDTH)[None, :]
    return tl.load(parts, index < chunk.programs, other=other)


@triton.jit
def _mean(k: Rows, chunk: Chunk, statistics: "tl.tensor | None", column: tl.tensor, PITCH: tl.constexpr) -> tl.tensor:
    if k.given_mean is None:
        mean = tl.sum(_of_all_chunks(statistics + MEAN * PITCH + column, chunk, 0.0, k.cut.WIDTH, PITCH), 0)
    else:
        mean = load_channels(k.given_mean, chunk.channel_row, column, k.cut)
    return mean


@triton.jit
def _rotated(
    k: Rows, chunk: Chunk, block: tl.tensor, column: tl.tensor, rotated_mean: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    # k - mean would not be exact in 16 bits, so the tensor cores rotate k as it is, and the mean is rotated apart.
    rotated = rotate(_read(k, chunk, block, column), hadamard(tl.arange(0, k.cut.WIDTH)))
    return tl.where(exists, rotated - rotated_mean[None, :], 0.0)


@triton.jit
def _largest(k: Rows, rotated: tl.tensor, counts: tl.tensor) -> tl.tensor:
    by_key = tl.where(counts, tl.max(tl.abs(rotated), 1, keep_dims=True), 0.0)
    largest = tl.max(by_key)
    if k.given_mean is not None:  # the keys' own mean would have shown what is not finite
        largest += tl.sum(nan_unless_finite(by_key))
    return largest


@triton.jit
def _saturated(tile: tl.tensor, counts: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Brings the keys that do not count, and so may hold anything, into the range of those that do."""
    return tl.where(counts, tile, tl.where(tl.abs(tile) < float("inf"), tl.clamp(tile, -limit, limit), 0.0))


@triton.jit
def _write_keys(
    k: Rows, chunk: Chunk, statistics: "tl.tensor | None", shares: "tl.tensor | None", PITCH: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = k.cut.WIDTH
    PARTS: tl.constexpr = k.cut.PARTS
    CODES: tl.constexpr = k.form.data.dtype.element_ty
    fault = tl.zeros((), tl.float32)
    for part in range(PARTS):
        mean = _mean(k, chunk, statistics, part * WIDTH, PITCH)
        fault += tl.sum(nan_unless_finite(mean))
        if chunk.leads:
            store_channels(k.form.mean, chunk.channel_row, part * WIDTH, k.cut, mean)
    if PARTS == 1:
        rotated_mean = rotate_vector(_mean(k, chunk, statistics, 0, PITCH))
    within = tl.arange(0, KEY_BLOCK)[:, None] * (PARTS * WIDTH) + tl.arange(0, WIDTH)[None, :]
    for block in range(chunk.first_block, chunk.end_block):
        exists, counts, _ = _weights(shares, chunk, block)
        # A block's scale needs all of its parts, and registers hold one, so each of several is rotated twice.
        if PARTS == 1:
            rotated = _rotated(k, chunk, block, 0, rotated_mean, exists)
            largest = _largest(k, rotated, counts)
        else:
            largest = tl.zeros((), tl.float32)
            for part in range(PARTS):
                part_mean = rotate_vector(_mean(k, chunk, statistics, part * WIDTH, PITCH))
                part_largest = _largest(k, _rotated(k, chunk, block, part * WIDTH, part_mean, exists), counts)
                largest = tl.maximum(largest, part_largest, propagate_nan=tl.PropagateNan.ALL)
        scale, multiplier = code_scale(largest, WIDTH, CODES)
        tl.store(k.form.scale + chunk.form_block + block, scale + fault)
        data = k.form.data + (chunk.form_block + block) * (KEY_BLOCK * PARTS * WIDTH) + within
        for part in range(PARTS):
            if PARTS > 1:
                part_mean = rotate_vector(_mean(k, chunk, statistics, part * WIDTH, PITCH))
                rotated = _rotated(k, chunk, block, part * WIDTH, part_mean, exists)
            _store_keys(data + part * WIDTH, rotated, multiplier, None if shares is None else counts)


@triton.jit
def _store_keys(data: tl.tensor, rotated: tl.tensor, multiplier: tl.tensor, counts: "tl.tensor | None") -> None:
    CODES: tl.constexpr = data.dtype.element_ty
    if counts is not None:
        rotated = _saturated(rotated, counts, (INT8_MAX.value if CODES.is_int8() else FP8_MAX.value) / multiplier)
    tl.store(data, to_codes(rotated, multiplier, CODES))


@triton.jit
def _write_values(
    v: Rows,
    chunk: Chunk,
    statistics: "tl.tensor | None",
    shares: "tl.tensor | None",
    column: tl.tensor,
    PITCH: tl.constexpr,
) -> None:
    """With no statistics the values are e4m3 already."""
    WIDTH: tl.constexpr = v.cut.WIDTH
    if statistics is not None:
        low = tl.min(_of_all_chunks(statistics + LOW * PITCH + column, chunk, float("inf"), WIDTH, PITCH), 0)
        high = tl.max(_of_all_chunks(statistics + HIGH * PITCH + column, chunk, -float("inf"), WIDTH, PITCH), 0)
        center = tl.where(low > high, 0.0, tl.minimum(tl.maximum(low, 0.0), high))
        largest = tl.maximum(tl.maximum(high - center, center - low), SMALLEST_RANGE)
        if chunk.leads:
            store_channels(v.form.center, chunk.channel_row, column, v.cut, center)
            store_channels(v.form.scale, chunk.channel_row, column, v.cut, largest / FP8_MAX)
        multiplier = FP8_MAX.value / largest
    within = (tl.arange(0, WIDTH) + column)[:, None] * KEY_BLOCK + tl.arange(0, KEY_BLOCK)[None, :]
    for block in range(chunk.first_block, chunk.end_block):
        tile = _read(v, chunk, block, column)
        if statistics is not None:
            exists, counts, _ = _weights(shares, chunk, block)
            scaled = (tile.to(tl.float32) - center[None, :]) * multiplier[None, :]  # the conversion saturates
            if shares is not None:
                exists &= counts | (tl.abs(tile.to(tl.float32)) < float("inf"))
            tile = tl.where(exists, scaled, 0.0).to(tl.float8e4nv)
        data = v.form.data + (chunk.form_block + block) * (v.cut.PARTS * WIDTH * KEY_BLOCK)
        tl.store(data + within, in_key_order(tile.T))
