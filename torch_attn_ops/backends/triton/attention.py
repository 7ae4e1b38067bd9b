"""The forward loop, for every precision. One program takes one tile of one head's queries past all of its keys."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from .bounds import Bounds, hide, key_range
from .formats import KEY_BLOCK, hadamard, in_key_order, int8_scale, key_slots, nan_unless_finite, round_to_int8
from .launch import launch
from .memory import Head, Stream, Strided, load_tile, store_tile, streamed, strided
from .quantize import quantize
from .softmax import INT8_UNIT, Exponents, exponents, log_sum, weigh
from .tiles import forward_tiles

# FP8 weights are summed by the tensor cores, against this many columns of ones: the sum is then that of the rounded
# weights, which cancels their bias, and they need not be converted back.
SUM_COLUMNS = tl.constexpr(16)


class Config(NamedTuple):
    QUERIES: tl.constexpr
    KEYS: tl.constexpr
    DIM: tl.constexpr
    INT8: tl.constexpr  # Q·K
    FP8: tl.constexpr  # P·V
    POSITIVE_SCALE: tl.constexpr
    OUT_MAX: tl.constexpr


class Scales(NamedTuple):
    """The quantized forms without their data; None where the precision has no such form."""

    key_scale: Any = None
    key_mean: Any = None
    value_scale: Any = None
    value_center: Any = None


class Queries(NamedTuple):
    """What stays the same from one key tile to the next."""

    tile: tl.tensor
    units: Exponents
    first_row: tl.tensor
    kv_head: Head
    flat_kv_head: tl.tensor  # batch * kv_heads + head, in 64 bits
    bounds: Bounds
    ones: tl.tensor


class Sums(NamedTuple):
    """Each row's running maximum, sum of weights, and weighted sum of values."""

    top: tl.tensor
    total: tl.tensor
    weighted: tl.tensor


def attend(call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None) -> None:
    tiles, dim = forward_tiles(call, device), call.head_dim
    keys, values = (None, None) if call.precision == "exact" else quantize(call, device, tensors.k, tensors.v)
    k = streamed(call.heads_first(tensors.k) if keys is None else keys.data, device, tiles.keys, dim)
    if values is None:
        v = streamed(call.heads_first(tensors.v), device, tiles.keys, dim)
    else:
        v = streamed(values.data.flatten(2, 3), device, dim, tiles.keys)
    scale, out_max = float(call.softmax_scale), torch.finfo(call.dtype).max
    config = tiles.queries, tiles.keys, dim, keys is not None, values is not None, scale > 0, out_max
    launch(
        attention_forward,
        device,
        call.batch * call.heads * -(-call.q_len // tiles.queries),
        strided(call.heads_first(tensors.q)),
        k,
        v,
        Scales(*(keys[1:] if keys else ()), *(values[1:] if values else ())),
        strided(call.heads_first(out)),
        lse,
        call.heads,
        call.kv_heads,
        call.q_len,
        call.k_len,
        call.diagonal if call.is_causal else call.k_len - 1,
        scale,
        _weight_shift(call),
        Config(*map(tl.constexpr, config)),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


def _weight_shift(call: Call) -> float:
    """The log2 of a row's largest weight."""
    if call.precision == "int8_fp8" or call.dtype == torch.float16:
        return 8.0  # keeps small weights from underflowing
    return -1.0 - call.k_len.bit_length()  # the weights sum to under 1, so the largest bf16 values cannot overflow


@triton.jit(do_not_specialize=("heads", "kv_heads", "q_len", "k_len", "reach"))
def attention_forward(
    q: Strided,
    k: "Stream",
    v: "Stream",
    scales: Scales,
    out: Strided,
    lse: "tl.tensor | None",
    heads: tl.tensor,
    kv_heads: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    config: Config,
) -> None:
    q_tiles = tl.cdiv(q_len, config.QUERIES)
    flat_head = tl.program_id(0) // q_tiles
    first_row = (q_tiles - 1 - tl.program_id(0) % q_tiles) * config.QUERIES  # under a causal mask, the longest first
    head = Head(flat_head // heads, flat_head % heads)
    kv_head = Head(head.batch, head.index // (heads // kv_heads))
    flat_kv_head = head.batch.to(tl.int64) * kv_heads + kv_head.index
    channels = flat_kv_head * config.DIM + tl.arange(0, config.DIM)[None, :]
    bounds = Bounds(q_len, k_len, reach)

    tile = load_tile(q, head, first_row, q_len, config.QUERIES, config.DIM)
    removed = tl.zeros((config.QUERIES,), tl.float32)  # what taking out K's mean took from each of a row's scores
    if config.INT8 and lse is not None:
        removed = tl.sum(tile.to(tl.float32) * tl.load(scales.key_mean + channels), 1) * scale
    tile, row_scale = _prepare_queries(tile, scale, config)
    UNIT: tl.constexpr = INT8_UNIT if config.INT8 else 1.0
    units = exponents(row_scale * tl.abs(scale) * UNIT + nan_unless_finite(row_scale), shift)
    # Triton would write a constant to shared memory again in every step, so these ones are in disguise.
    ones = (tl.arange(0, config.KEYS * SUM_COLUMNS) + k_len > 0).to(tl.float32).reshape(SUM_COLUMNS, config.KEYS)
    ones = ones.to(tl.float8e4nv if config.FP8 else tl.float32).T
    queries = Queries(tile, units, first_row, kv_head, flat_kv_head, bounds, ones)

    sums = Sums(
        tl.full((config.QUERIES,), -float("inf"), tl.float32),
        tl.zeros((config.QUERIES, SUM_COLUMNS if config.FP8 else 1), tl.float32),
        tl.zeros((config.QUERIES, config.DIM), tl.float32),
    )
    # From the last tile to the first: after an attention sink at the start, FP8 would lose the small weights.
    whole, visited = key_range(bounds, first_row, config.QUERIES, config.KEYS)
    for step in tl.range(visited - whole, num_stages=1):
        sums = _step(sums, queries, k, v, scales, (visited - 1 - step) * config.KEYS, config, MASKED=True)
    if whole > 0:  # leaves no path past the loop to its final wait, for which ptxas would serialize the products
        for step in range(whole):
            sums = _step(sums, queries, k, v, scales, (whole - 1 - step) * config.KEYS, config, MASKED=False)

    total = tl.sum(sums.total, 1) * (1 / sums.total.shape[1])
    result = sums.weighted * (1 / total)[:, None]
    if config.FP8:
        result = tl.fma(result, tl.load(scales.value_scale + channels), tl.load(scales.value_center + channels))
    # Rounding can carry an average of finite values past the largest that the dtype holds.
    rounded_over = (tl.abs(result) > config.OUT_MAX) & (tl.abs(sums.weighted) < float("inf"))
    result = tl.where(rounded_over, tl.where(result > 0, config.OUT_MAX, -config.OUT_MAX), result)
    store_tile(out, head, first_row, q_len, tl.where((total == 0)[:, None], 0.0, result))
    if lse is not None:
        rows = first_row + tl.arange(0, config.QUERIES)
        top_score = sums.top * row_scale * tl.abs(scale) * UNIT + removed
        logs = tl.where(total == 0, -float("inf"), log_sum(top_score, total, units))
        tl.store(lse + flat_head.to(tl.int64) * q_len + rows, logs, rows < q_len)


@triton.jit
def _prepare_queries(tile: tl.tensor, scale: tl.tensor, config: Config) -> tuple[tl.tensor, tl.tensor]:
    """The left operand of Q·K, and each row's scale."""
    if not config.POSITIVE_SCALE:  # the operand takes the sign, so that a row's top score is its top product
        tile = (tile.to(tl.float32) * tl.where(scale < 0, -1.0, 0.0)).to(tile.dtype)
    if config.INT8:
        # The two permutations cancel, and leave each channel in the thread that feeds it back to the tensor cores.
        rotated = tl.dot(tile, hadamard(key_slots(config.DIM)).to(tile.dtype))
        row_scale, multiplier = int8_scale(tl.max(tl.abs(rotated), 1), config.DIM)
        operand = in_key_order(round_to_int8(rotated, multiplier[:, None]))
    else:
        operand = tile
        row_scale = tl.full((config.QUERIES,), 1.0, tl.float32)
    return operand, row_scale


@triton.jit
def _step(
    sums: Sums,
    queries: Queries,
    k: "Stream",
    v: "Stream",
    scales: Scales,
    first_key: tl.tensor,
    config: Config,
    MASKED: tl.constexpr,
) -> Sums:
    k_len = queries.bounds.k_len
    block = first_key // KEY_BLOCK
    key_scale = None
    if config.INT8:
        key_scale = tl.load(scales.key_scale + queries.flat_kv_head * tl.cdiv(k_len, KEY_BLOCK) + block)
    keys = load_tile(k, queries.kv_head, first_key, k_len if MASKED else None, config.KEYS, config.DIM)
    products = tl.dot(queries.tile, keys.T)
    if MASKED:
        products = hide(products, queries.bounds, queries.first_row, first_key)
    weights, decay, top = weigh(products, key_scale, sums.top, queries.units)

    decay = decay[:, None]
    if config.FP8:
        values = load_tile(v, queries.kv_head, block * config.DIM, None, config.DIM, config.KEYS, first_key % KEY_BLOCK)
        rounded = in_key_order(weights.to(tl.float8e4nv))
        # The tensor cores' FP8 accumulator truncates, so it starts from zero in every tile.
        total = tl.fma(sums.total, decay, tl.dot(rounded, queries.ones))
        weighted = tl.fma(sums.weighted, decay, tl.dot(rounded, values.T))
    else:
        values = load_tile(v, queries.kv_head, first_key, k_len if MASKED else None, config.KEYS, config.DIM)
        total = tl.fma(sums.total, decay, tl.sum(weights, 1, keep_dims=True))
        weighted = tl.dot(weights.to(values.dtype), values, sums.weighted * decay)
    return Sums(top, total, weighted)
