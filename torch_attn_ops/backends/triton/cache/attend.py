"""Attention over a cache. One program takes one tile of a KV head's query rows past one piece of the keys it sees.

Keys are counted from the sequence's `begin`, so that only a last tile has slots that are not in use.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..bounds import Bounds, KeyTiles, bounds_of, hide, key_tiles
from ..config import Config
from ..e4m3 import widen
from ..launch import writes
from ..memory import Channels, Strided
from ..names import cache_name
from ..products import add_product
from ..queries import Parts
from ..rows import Rows, factor_of, load_rows, starts_of
from ..sequences import find_sequence
from ..softmax import Exponents, exponents, weigh
from ..step import Sums, no_sums, sign_of
from ..terms import add_alibi, scaled
from .merge import write_partials, write_results
from .pages import Cache, Paging, pages_of, slots_of
from .survey import BEGIN, END, EXTRA_JOBS, FIRST_PARTIAL, FIRST_QUERY, PIECES, QUERIES, ROW, SOUND, field, recorded

SIZES = (*Paging._fields[1:], "lse_batch_stride", "batch", "heads", "kv_heads", "q_len", "jobs", "left", "right")


class Reading(NamedTuple):
    """What the kernel is compiled for, beside its `Config`."""

    DTYPE: tl.constexpr  # of the products' operands
    ALIGNED: tl.constexpr  # the caches' rows are dense and 16-byte aligned
    whole_v: Channels  # all the slices


class Place(NamedTuple):
    row: tl.tensor  # the sequence's, in the page table or a flat cache
    kv_head: tl.tensor
    begin: tl.tensor
    first_channel: tl.tensor  # of V
    bounds: Bounds
    tiles: KeyTiles


class Operand(NamedTuple):
    """The rows of q or qv."""

    starts: tl.tensor
    exists: tl.tensor
    parts: Parts  # empty unless they are held
    factor: tl.tensor  # of its products: a descale, with the sign of the scale


class Scoring(NamedTuple):
    rows: Rows
    gain: tl.tensor  # for each row, what turns a product into a score; not negative
    slopes: tl.tensor
    units: Exponents
    weight_gain: tl.tensor  # for fp32 weights, in place of the shift of their exponents


@writes("partials", "out", "lse")
@triton.jit(do_not_specialize=SIZES, repr=cache_name)
def attend(
    q: Strided,
    qv: "Strided | None",
    k_cache: Cache,
    v_cache: Cache,
    q_descale: "Strided | None",
    k_descale: "Strided | None",
    v_descale: "Strided | None",
    slopes: "Strided | None",
    softcap: "tl.tensor | None",
    partials: Strided,
    out: Strided,
    lse: tl.tensor,
    sinks: "tl.tensor | None",
    records: tl.tensor,
    table: "tl.tensor | None",
    table_stride: tl.tensor,
    page_size: tl.tensor,
    multiplier: tl.tensor,
    shift: tl.tensor,
    lse_batch_stride: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    q_len: tl.tensor,
    jobs: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    weight_shift: tl.tensor,
    config: Config,
    reading: Reading,
) -> None:
    # Neighbouring programs take neighbouring heads, which share a page's ids and, in NHD, its lines of memory.
    program = tl.program_id(0) // config.SLICES
    job, kv_head = program // kv_heads, program % kv_heads
    sequence = find_sequence(field(records, EXTRA_JOBS, 0, batch), job, 1, batch, jobs)
    if sequence >= batch:
        return
    job -= recorded(records, EXTRA_JOBS, sequence, batch) + sequence
    queries, pieces = recorded(records, QUERIES, sequence, batch), recorded(records, PIECES, sequence, batch)
    begin, end = recorded(records, BEGIN, sequence, batch), recorded(records, END, sequence, batch)
    row, first_query = recorded(records, ROW, sequence, batch), recorded(records, FIRST_QUERY, sequence, batch)
    group, piece = heads // kv_heads, job % pieces
    tile = tl.cdiv(queries.to(tl.int64) * group, config.QUERIES) - 1 - job // pieces  # if causal, the longest first
    if (tile < 0) | (recorded(records, SOUND, sequence, batch) == 0):
        return

    first_index = (tile * config.QUERIES // group).to(tl.int32)
    flat = (tile * config.QUERIES % group).to(tl.int32) + tl.arange(0, config.QUERIES)
    index = first_index + flat // group
    rows = Rows(sequence, kv_head * group + flat % group, first_query + index, index, index < queries, index < queries)
    bounds = bounds_of(queries, end - begin, left, right, 1)
    tiles = key_tiles(bounds, first_index, tl.max(flat) // group + 1, config.KEYS, True)
    seen = (tiles.end - tiles.first).to(tl.int64)
    tiles = KeyTiles(
        tiles.first + (seen * piece // pieces).to(tl.int32),
        tiles.first_whole,
        tiles.end_whole,
        tiles.first + (seen * (piece + 1) // pieces).to(tl.int32),
    )
    SLICE: tl.constexpr = config.v.PARTS * config.v.WIDTH
    first_channel = tl.minimum(tl.program_id(0) % config.SLICES * SLICE, config.VALUE_WIDTH - SLICE)
    place = Place(row, kv_head, begin, first_channel, bounds, tiles)

    scale *= factor_of(q_descale, sequence, kv_head)
    sign, value_factor = sign_of(scale), factor_of(v_descale, sequence, kv_head)
    q_rows = _operand(q, rows, sign * factor_of(k_descale, sequence, kv_head), config.qk, config, reading)
    if qv is not None:
        qv_rows = _operand(qv, rows, sign * value_factor, reading.whole_v, config, reading)
    gain = tl.abs(scale) + tl.zeros((config.QUERIES,), tl.float32)
    unit = tl.full((config.QUERIES,), 1.0, tl.float32) if config.TRUE_SCORES else gain
    units = exponents(unit, 0.0 if config.FP32 else weight_shift)
    scoring = Scoring(rows, gain, factor_of(slopes, sequence, rows.head), units, tl.exp2(weight_shift))

    paging = Paging(table, table_stride, page_size, multiplier, shift)
    sums = no_sums(config)
    if tiles.end > tiles.first:  # see `_visit_whole` in ../attention.py
        pages = _pages(paging, place, tiles.first, config.KEYS)
        for key_tile in range(tiles.first, tiles.end):
            # Loaded a step early, the ids do not use up one of the stages by which K and V run ahead.
            following = _pages(paging, place, key_tile + 1, config.KEYS)
            keys = key_tile * config.KEYS + tl.arange(0, config.KEYS)
            k_rows = slots_of(k_cache, paging, pages, kv_head, begin + keys)
            v_rows = slots_of(v_cache, paging, pages, kv_head, begin + keys)
            k_stride = None if reading.ALIGNED else k_cache.channel_stride
            v_stride = None if reading.ALIGNED else v_cache.channel_stride
            used = keys < bounds.k_len
            scores = _products(q_rows, k_rows, used, k_stride, config.qk, config, reading)
            values = _load_parts(v_rows, used, first_channel, v_stride, config.v, reading.DTYPE)
            if qv is not None:
                if config.SLICES == 1 and config.HOLDS_QUERIES:
                    more = _times(qv_rows.parts, values)
                else:
                    more = _products(qv_rows, v_rows, used, v_stride, reading.whole_v, config, reading)
                scores = tl.fma(more, qv_rows.factor, scores * q_rows.factor)
            elif not config.POSITIVE_SCALE:
                scores *= q_rows.factor
            sums = _accumulate(sums, scores, values, key_tile, place, scoring, softcap, slopes is not None, config)
            pages = following

    total = tl.sum(sums.total, 1)
    if pieces == 1:
        logs = Strided(lse, lse_batch_stride, q_len, tl.full((), 1, tl.int32))
        write_results(
            out,
            logs,
            sinks,
            rows,
            rows.exists,
            sums.top * unit,
            total,
            value_factor,
            sums.weighted,
            first_channel,
            weight_shift,
            config.v.SIZE,
            config.OUT_MAX,
        )
    else:
        first_partial = recorded(records, FIRST_PARTIAL, sequence, batch) + piece * queries
        starts = starts_of(partials, 0, rows.head, first_partial + index)
        write_partials(starts, rows.exists, sums.top, total, unit, sums.weighted, first_channel, config.v.SIZE)


@triton.jit
def _pages(paging: Paging, place: Place, key_tile: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    keys = key_tile * KEYS + tl.arange(0, KEYS)
    return pages_of(paging, place.row, place.begin + keys, keys < place.bounds.k_len)


@triton.jit
def _load_parts(
    starts: tl.tensor,
    wanted: tl.tensor,
    first_channel: tl.tensor,
    stride: "tl.tensor | None",
    cut: Channels,
    DTYPE: tl.constexpr,
) -> Parts:
    parts: Parts = ()
    for part in tl.static_range(cut.PARTS):
        parts += (
            widen(load_rows(starts, wanted, first_channel + part * cut.WIDTH, cut.WIDTH, cut.SIZE, stride), DTYPE),
        )
    return parts


@triton.jit
def _operand(
    tensor: Strided, rows: Rows, factor: tl.tensor, cut: Channels, config: Config, reading: Reading
) -> Operand:
    starts = starts_of(tensor, rows.sequence, rows.head, rows.token)
    parts: Parts = ()
    if config.HOLDS_QUERIES:
        parts = _load_parts(starts, rows.exists, 0, None, cut, reading.DTYPE)
    return Operand(starts, rows.exists, parts, factor)


@triton.jit
def _times(left: Parts, right: Parts) -> tl.tensor:
    products = None
    for part in tl.static_range(len(left)):
        products = add_product(left[part], right[part].T, products)
    return products


@triton.jit
def _products(
    operand: Operand,
    slots: tl.tensor,
    used: tl.tensor,
    stride: "tl.tensor | None",
    cut: Channels,
    config: Config,
    reading: Reading,
) -> tl.tensor:
    if config.HOLDS_QUERIES:
        products = _times(operand.parts, _load_parts(slots, used, 0, stride, cut, reading.DTYPE))
    else:
        products = tl.zeros((config.QUERIES, config.KEYS), tl.float32)
        for part in range(cut.PARTS):
            left = load_rows(operand.starts, operand.exists, part * cut.WIDTH, cut.WIDTH, cut.SIZE)
            right = load_rows(slots, used, part * cut.WIDTH, cut.WIDTH, cut.SIZE, stride)
            products = add_product(widen(left, reading.DTYPE), widen(right, reading.DTYPE).T, products)
    return products


@triton.jit
def _accumulate(
    sums: Sums,
    scores: tl.tensor,
    values: Parts,
    key_tile: tl.tensor,
    place: Place,
    scoring: Scoring,
    softcap: "tl.tensor | None",
    ALIBI: tl.constexpr,
    config: Config,
) -> Sums:
    first_key, index = key_tile * config.KEYS, scoring.rows.index
    if config.TRUE_SCORES:
        scores = scaled(scores, scoring.gain, tl.zeros_like(scoring.gain), softcap, config.FP32)
    if ALIBI:
        scores = add_alibi(scores, scoring.slopes[:, None], index + (place.bounds.diagonal - first_key))
    if (key_tile < place.tiles.first_whole) | (key_tile >= place.tiles.end_whole):
        scores = hide(scores, place.bounds, index, first_key, True)
    weights, decay, top = weigh(scores, None, sums.top, scoring.units, config.products)
    if config.FP32:
        weights *= scoring.weight_gain
    weighted: Parts = ()
    for part in tl.static_range(config.v.PARTS):
        weighted += (add_product(weights.to(values[part].dtype), values[part], sums.weighted[part] * decay[:, None]),)
    total = tl.fma(sums.total, decay[:, None], tl.sum(weights, 1, keep_dims=True))
    return Sums(top, total, sums.kept, sums.unrounded, weighted)
