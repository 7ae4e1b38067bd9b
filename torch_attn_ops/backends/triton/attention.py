"""The forward kernel, for every precision and option. One program takes one tile of queries past the keys it sees."""

import triton
import triton.language as tl

from .bounds import bounds_of, key_tiles
from .config import Config, Scales
from .dropout import Dropout
from .formats import KEY_BLOCK, nan_unless_finite
from .launch import writes
from .masks import Mask, list_of, listed_before, listed_tile
from .memory import Head, Stream, Strided, load_channels, load_tile, store_tile
from .names import forward_name
from .queries import Parts, quantize_rows, times_mean
from .sequences import Lengths, nearest, span_of, tile_in_slot
from .softmax import excess, exponents, log_sum, within_range
from .step import SUM_COLUMNS, Inputs, Place, Queries, Sums, no_sums, step, with_sign
from .terms import Terms, join_sink, slope_of

SIZES = ("batch", "heads", "kv_heads", "q_len", "k_len", "slots", "blocks", "left", "right", "bottom_right")


@writes("out", "lse", "remainder")
@triton.jit(do_not_specialize=SIZES, repr=forward_name)
def attention_forward(
    q: Strided,
    k: "Stream",
    v: "Stream",
    scales: Scales,
    out: Strided,
    lse: "tl.tensor | None",
    remainder: "tl.tensor | None",
    q_lengths: Lengths,
    k_lengths: Lengths,
    terms: Terms,
    mask: "Mask | None",
    dropout: "Dropout | None",
    batch: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    left: "tl.tensor | None",
    right: tl.tensor,
    bottom_right: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    config: Config,
) -> None:
    """A head has `slots` query tiles, and its keys have `blocks` in a quantized form."""
    program = tl.program_id(0) // config.SLICES
    flat_head, slot = program // slots, slots - 1 - program % slots  # under a causal mask, the longest first
    sequence, first_row = tile_in_slot(q_lengths, flat_head // heads, slot, config.QUERIES, batch, q_len)
    q_span, k_span = span_of(q_lengths, sequence, batch, q_len), span_of(k_lengths, sequence, batch, k_len)
    first_block = 0
    if q_lengths.edges is not None:
        if first_row >= q_span.room:
            return
        sequence = nearest(sequence, batch)
        first_block = k_span.start // KEY_BLOCK + sequence
    head = flat_head % heads
    kv_head = head // (heads // kv_heads)
    SLICE: tl.constexpr = config.v.PARTS * config.v.WIDTH
    place = Place(
        sequence,
        Head(q_span.batch, head, q_span.start),
        Head(k_span.batch, kv_head, first_block * KEY_BLOCK if config.QUANTIZED else k_span.start),
        Head(k_span.batch, kv_head, first_block * config.VALUE_WIDTH if config.FP8_VALUES else k_span.start),
        first_row,
        tl.minimum(tl.program_id(0) % config.SLICES * SLICE, config.VALUE_WIDTH - SLICE),  # slices may overlap
        flat_head.to(tl.int64) * q_len + q_span.start + first_row,
        sequence.to(tl.int64) * kv_heads + kv_head,
        (k_span.batch.to(tl.int64) * kv_heads + kv_head) * blocks + first_block,
        bounds_of(q_span.length, k_span.length, left, right, bottom_right),
    )
    inputs = Inputs(q, k, v, scales, terms, mask, dropout)
    NEEDS_MEAN: tl.constexpr = lse is not None or terms.softcap is not None or terms.sinks is not None
    queries = _prepare(inputs, place, scale, shift, config, NEEDS_MEAN)
    sums = _visit_keys(inputs, place, queries, config)
    _finish(sums, inputs, place, queries, out, lse, remainder, q_span.room, shift, config)


@triton.jit
def _prepare(
    inputs: Inputs, place: Place, scale: tl.tensor, shift: tl.tensor, config: Config, NEEDS_MEAN: tl.constexpr
) -> Queries:
    scales, q_len = inputs.scales, place.bounds.q_len
    WIDTH: tl.constexpr = config.qk.WIDTH
    STAGED: tl.constexpr = scales.query_scale is not None
    SIZE: tl.constexpr = config.qk.PARTS * WIDTH if STAGED else config.qk.SIZE
    if scales.q_descale is not None:
        scale *= tl.load(scales.q_descale + place.channel_row)
    if scales.k_descale is not None:
        scale *= tl.load(scales.k_descale + place.channel_row)
    parts: Parts = ()
    for part in tl.static_range(config.qk.PARTS if config.HOLDS_QUERIES else 0):
        parts += (load_tile(inputs.q, place.head, place.first_row, q_len, config.QUERIES, part * WIDTH, WIDTH, SIZE),)

    row_scale = tl.full((config.QUERIES,), 1.0, tl.float32)
    if STAGED:
        rows = tl.arange(0, config.QUERIES)
        row_scale = tl.load(scales.query_scale + place.flat_row + rows, place.first_row + rows < q_len, other=0.0)
    removed = tl.zeros((config.QUERIES,), tl.float32)
    if config.QUANTIZED and NEEDS_MEAN:
        removed = (
            times_mean(parts, row_scale if STAGED else None, scales.key_mean, place.channel_row, config.qk) * scale
        )
    if not config.POSITIVE_SCALE:
        parts = [with_sign(tile, scale) for tile in parts]
    if config.QUANTIZED and not STAGED:
        parts, row_scale = quantize_rows(parts, tl.float8e4nv if config.FP8_CODES else tl.int8)

    gain = row_scale * tl.abs(scale) + nan_unless_finite(row_scale)
    if config.TRUE_SCORES:
        top_unit = tl.full((config.QUERIES,), 1.0, tl.float32)
    else:
        top_unit = gain * (config.products.UNIT if config.QUANTIZED else 1.0)
    slope = 0.0
    if inputs.terms.slopes is not None:
        slope = slope_of(inputs.terms, place.sequence, place.head.index)
    # Triton would write a constant to shared memory again in every step, so these ones are in disguise.
    ones = (tl.arange(0, config.KEYS * SUM_COLUMNS) + q_len >= 0).to(tl.float32).reshape(SUM_COLUMNS, config.KEYS)
    ones = ones.to(tl.float8e4nv if config.FP8_VALUES else tl.float32).T
    # An exponent near the shift has fewer bits than fp32 weights need, so those are shifted by a product.
    units = exponents(top_unit, 0.0 if config.FP32 else shift)
    return Queries(parts, scale, row_scale, gain, removed, slope, units, tl.exp2(shift), ones)


@triton.jit
def _visit_keys(inputs: Inputs, place: Place, queries: Queries, config: Config) -> Sums:
    """From the last tile to the first: after an attention sink at the start, FP8 would lose the small weights."""
    sums: Sums = no_sums(config)
    tiles = key_tiles(place.bounds, place.first_row, config.QUERIES, config.KEYS, config.LEFT)
    # Both edges share one loop. Given two alike, ptxas 12.8 lets one use matrix descriptors that only the other sets.
    sides = 1 + (tiles.first_whole > tiles.first).to(tl.int32) if config.LEFT else 1
    first, end, end_whole = tiles.end_whole, tiles.end, tiles.end_whole
    for _ in tl.range(sides, disable_licm=True):
        for index in tl.range(end - first, num_stages=1):
            sums = step(sums, inputs, place, queries, end - 1 - index, None, config, EDGE=True)
        sums = _visit_whole(sums, inputs, place, queries, tiles.first_whole, end_whole, config)
        first, end, end_whole = tiles.first, tiles.first_whole, tiles.first_whole
    return sums


@triton.jit
def _visit_whole(
    sums: Sums, inputs: Inputs, place: Place, queries: Queries, first: tl.tensor, end: tl.tensor, config: Config
) -> Sums:
    # Each test leaves no path past its loop to the loop's final wait, for which ptxas would serialize the products.
    if inputs.mask is None:
        if end > first:
            for index in range(end - first):
                sums = step(sums, inputs, place, queries, end - 1 - index, None, config, EDGE=False)
    else:
        listing = list_of(inputs.mask, place.head, place.first_row // config.QUERIES)
        first_entry, end_entry = listed_before(listing, first), listed_before(listing, end)
        if end_entry > first_entry:
            entry = listed_tile(listing, end_entry - 1)
            for index in range(end_entry - first_entry):
                # Loaded a step early, an entry does not use up one of the stages by which K and V run ahead.
                following = listed_tile(listing, end_entry - 2 - index)
                sums = step(sums, inputs, place, queries, entry >> 1, (entry & 1) != 0, config, EDGE=False)
                entry = following
    return sums


@triton.jit
def _finish(
    sums: Sums,
    inputs: Inputs,
    place: Place,
    queries: Queries,
    out: Strided,
    lse: "tl.tensor | None",
    remainder: "tl.tensor | None",
    room: tl.tensor,
    shift: tl.tensor,
    config: Config,
) -> None:
    """Writes the tile's rows up to `room`, the unused ones too."""
    scales, rows = inputs.scales, tl.arange(0, config.QUERIES)
    total = tl.sum(sums.total, 1) * (1 / sums.total.shape[1])
    empty = (total == 0) | (place.first_row + rows >= place.bounds.q_len)
    top_score = sums.top
    if not config.TRUE_SCORES:
        top_score = top_score * queries.row_scale * tl.abs(queries.scale)
        top_score *= config.products.UNIT if config.QUANTIZED else 1.0
    if inputs.terms.softcap is None:
        top_score += queries.removed
    unshifted = total / queries.weight_gain if config.FP32 else total
    logs = tl.where(empty, -float("inf"), log_sum(top_score, unshifted, queries.units))
    if inputs.terms.sinks is not None:
        logs, share = join_sink(logs, tl.load(inputs.terms.sinks + place.head.index))

    for part in tl.static_range(config.v.PARTS):
        column = place.first_channel + part * config.v.WIDTH
        result = sums.weighted[part] * (1 / total)[:, None]
        if scales.value_scale is not None:
            center = load_channels(scales.value_center, place.channel_row, column, config.v)[None, :]
            if inputs.dropout is not None:
                center *= (tl.sum(sums.kept, 1) * (1 / SUM_COLUMNS) / total)[:, None]
            result = tl.fma(
                result, load_channels(scales.value_scale, place.channel_row, column, config.v)[None, :], center
            )
        result = within_range(result, sums.weighted[part], config.OUT_MAX)
        if scales.v_descale is not None:
            result *= tl.load(scales.v_descale + place.channel_row)
        if inputs.terms.sinks is not None:
            result *= share[:, None]
        if inputs.dropout is not None:
            result *= inputs.dropout.gain
        store_tile(out, place.head, place.first_row, room, column, config.v.SIZE, tl.where(empty[:, None], 0.0, result))
    if lse is not None:
        tl.store(lse + place.flat_row + rows, logs, place.first_row + rows < room)
    if remainder is not None:
        if config.QUANTIZED or config.TRUE_SCORES:
            gap = top_score - logs
        else:
            gap = excess(sums.top, tl.abs(queries.scale), logs)
        rest = log_sum(gap, sums.unrounded if config.UNROUNDED else unshifted, queries.units)
        rest = tl.where(empty, -float("inf"), rest)
        if inputs.terms.sinks is not None:
            rest = join_sink(rest, tl.load(inputs.terms.sinks + place.head.index) - logs)[0]
        rest = tl.where(tl.abs(logs) == float("inf"), 0.0, rest)
        tl.store(remainder + place.flat_row + rows, rest, place.first_row + rows < room)
