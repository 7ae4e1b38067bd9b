"""One step of the forward loop: a tile of queries meets a tile of keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .bounds import Bounds, hide
from .config import Config, Scales
from .dropout import kept
from .formats import KEY_BLOCK, in_key_order
from .masks import apply_mask, key_bias, mask_tile
from .memory import Head, Stream, Strided, load_tile
from .products import add_product, to_bf16
from .queries import Parts
from .softmax import Exponents, weigh
from .terms import Terms, add_alibi, scaled

# FP8 weights are summed by the tensor cores, against this many columns of ones: the sum is then that of the rounded
# weights, which cancels their bias, and they need not be converted back.
SUM_COLUMNS = tl.constexpr(16)


class Inputs(NamedTuple):
    """The kernel's arguments that a step reads."""

    q: Strided
    k: Stream
    v: Stream
    scales: Scales
    terms: Terms
    mask: Any
    dropout: Any


class Place(NamedTuple):
    """Where a program works. Indices that count over all heads are 64-bit."""

    sequence: tl.tensor
    head: Head
    k_head: Head
    v_head: Head
    first_row: tl.tensor
    first_channel: tl.tensor  # of V
    flat_row: tl.tensor  # the first row's place in lse
    channel_row: tl.tensor  # sequence * kv_heads + KV head
    form_block: tl.tensor  # the sequence's first block in the forms
    bounds: Bounds


class Queries(NamedTuple):
    """What stays the same from one key tile to the next."""

    parts: Parts  # the left operands of Q·K
    scale: tl.tensor  # the softmax's
    row_scale: tl.tensor  # that of each row's codes
    gain: tl.tensor  # for each row, what turns a product, times its key scale, into a score
    removed: tl.tensor  # what taking out K's mean took from each of a row's scores
    slope: tl.tensor
    units: Exponents
    weight_gain: tl.tensor  # for fp32 weights, in place of the shift of their exponents
    ones: tl.tensor


class Sums(NamedTuple):
    """Each row's running maximum, sum of weights, and weighted sum of values."""

    top: tl.tensor
    total: tl.tensor
    kept: tl.tensor  # of the FP8 weights that dropout leaves, which V's center is weighted by
    unrounded: tl.tensor  # of the FP8 weights before they are rounded, as the backward rebuilds them
    weighted: Parts


@triton.jit
def no_sums(config: Config) -> Sums:
    weighted: Parts = ()
    for _ in tl.static_range(config.v.PARTS):
        weighted += (tl.zeros((config.QUERIES, config.v.WIDTH), tl.float32),)
    zeros = tl.zeros((config.QUERIES, SUM_COLUMNS if config.FP8_VALUES else 1), tl.float32)
    top = tl.full((config.QUERIES,), -float("inf"), tl.float32)
    return Sums(top, zeros, zeros, tl.zeros_like(top), weighted)


@triton.jit
def sign_of(scale: tl.tensor) -> tl.tensor:
    return tl.where(scale < 0, -1.0, tl.where(scale > 0, 1.0, 0.0))


@triton.jit
def with_sign(tile: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Q takes the scale's sign, so that a row's top score is its top product."""
    return (tile.to(tl.float32) * sign_of(scale)).to(tile.dtype)


@triton.jit
def step(
    sums: Sums,
    inputs: Inputs,
    place: Place,
    queries: Queries,
    tile: tl.tensor,
    mixed: "tl.tensor | None",
    config: Config,
    EDGE: tl.constexpr,
) -> Sums:
    """The bounds hide some of an EDGE tile. Of any other under a mask, `mixed` says whether the mask changes it."""
    first_key = tile * config.KEYS
    key_scale = None
    if config.QUANTIZED:
        key_scale = tl.load(inputs.scales.key_scale + place.form_block + first_key // KEY_BLOCK)
    # Loaded after the product, the mask would come late, and Triton would give the softmax its layout.
    if config.KEY_MASK:
        mask = key_bias(inputs.mask, place.head, first_key, config.KEYS)
    elif inputs.mask is not None:
        mask = mask_tile(
            inputs.mask, place.head, place.bounds, place.first_row, first_key, mixed, config.QUERIES, config.KEYS
        )

    scores = _products(inputs, place, queries, first_key, place.bounds.k_len if EDGE else None, config)
    if config.TRUE_SCORES:
        scores = _true_scores(scores, key_scale, inputs.terms, place, queries, first_key, config)
    if inputs.mask is not None:
        scores = apply_mask(scores, mask, mixed, config.ADDITIVE)
    if EDGE:
        scores = hide(scores, place.bounds, place.first_row + tl.arange(0, config.QUERIES), first_key, config.LEFT)
    weights, decay, top = weigh(
        scores, None if config.TRUE_SCORES else key_scale, sums.top, queries.units, config.products
    )
    if config.FP32:
        weights *= queries.weight_gain
    total, kept_total, weighted = _accumulate(
        sums, weights, decay[:, None], inputs, place, queries, first_key, config, EDGE
    )
    unrounded = tl.fma(sums.unrounded, decay, tl.sum(weights, 1)) if config.UNROUNDED else sums.unrounded
    return Sums(top, total, kept_total, unrounded, weighted)


@triton.jit
def _products(
    inputs: Inputs, place: Place, queries: Queries, first_key: tl.tensor, end: "tl.tensor | None", config: Config
) -> tl.tensor:
    WIDTH: tl.constexpr = config.qk.WIDTH
    SIZE: tl.constexpr = config.qk.PARTS * WIDTH if config.QUANTIZED else config.qk.SIZE
    if config.HOLDS_QUERIES:
        products = None
        for part in tl.static_range(config.qk.PARTS):
            keys = load_tile(inputs.k, place.k_head, first_key, end, config.KEYS, part * WIDTH, WIDTH, SIZE)
            products = add_product(queries.parts[part], keys.T, products)
    else:
        products = tl.zeros((config.QUERIES, config.KEYS), tl.float32)
        for part in range(config.qk.PARTS):
            column, q_len = part * WIDTH, place.bounds.q_len
            rows = load_tile(inputs.q, place.head, place.first_row, q_len, config.QUERIES, column, WIDTH, SIZE)
            if not config.POSITIVE_SCALE:
                rows = with_sign(rows, queries.scale)
            keys = load_tile(inputs.k, place.k_head, first_key, end, config.KEYS, column, WIDTH, SIZE)
            products = add_product(rows, keys.T, products)
    return products


@triton.jit
def _true_scores(
    products: tl.tensor,
    key_scale: "tl.tensor | None",
    terms: Terms,
    place: Place,
    queries: Queries,
    first_key: tl.tensor,
    config: Config,
) -> tl.tensor:
    """The scores before the mask. Unless they are capped, they still lack `queries.removed`."""
    gain = queries.gain
    if key_scale is not None:
        gain *= key_scale
    scores = scaled(products, gain, queries.removed, terms.softcap, config.FP32)
    if terms.slopes is not None:
        aligned = place.first_row + place.bounds.diagonal - first_key + tl.arange(0, config.QUERIES)
        scores = add_alibi(scores, queries.slope, aligned)
    return scores


@triton.jit
def _accumulate(
    sums: Sums,
    weights: tl.tensor,
    decay: tl.tensor,
    inputs: Inputs,
    place: Place,
    queries: Queries,
    first_key: tl.tensor,
    config: Config,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, Parts]:
    left = weights
    if inputs.dropout is not None:
        stays = kept(
            inputs.dropout, place.sequence, place.head.index, place.first_row, first_key, config.QUERIES, config.KEYS
        )
        left = tl.where(stays, weights, 0.0)
    values = _value_parts(inputs.v, place, first_key, config, EDGE)
    weighted: Parts = ()
    kept_total = sums.kept
    if config.FP8_VALUES:
        rounded = in_key_order(left.to(tl.float8e4nv))
        # The tensor cores' FP8 accumulator truncates, so it starts from zero in every tile.
        if inputs.dropout is None:
            total = tl.fma(sums.total, decay, tl.dot(rounded, queries.ones))
        else:
            total = tl.fma(sums.total, decay, tl.dot(in_key_order(weights.to(tl.float8e4nv)), queries.ones))
            kept_total = tl.fma(sums.kept, decay, tl.dot(rounded, queries.ones))
        for part in tl.static_range(config.v.PARTS):
            weighted += (tl.fma(sums.weighted[part], decay, tl.dot(rounded, values[part].T)),)
    else:
        total = tl.fma(sums.total, decay, tl.sum(weights, 1, keep_dims=True))
        for part in tl.static_range(config.v.PARTS):
            weighted += (add_product(left.to(values[part].dtype), values[part], sums.weighted[part] * decay),)
    return total, kept_total, weighted


@triton.jit
def _value_parts(v: "Stream", place: Place, first_key: tl.tensor, config: Config, EDGE: tl.constexpr) -> Parts:
    """A tile of V, in the dtype that multiplies it. FP8 parts are transposed."""
    WIDTH: tl.constexpr = config.v.WIDTH
    parts: Parts = ()
    k_len = place.bounds.k_len
    for part in tl.static_range(config.v.PARTS):
        column = place.first_channel + part * WIDTH
        if config.FP8_VALUES:
            row = first_key // KEY_BLOCK * config.VALUE_WIDTH + column
            tile = load_tile(v, place.v_head, row, None, WIDTH, first_key % KEY_BLOCK, config.KEYS, KEY_BLOCK)
        else:
            tile = load_tile(
                v, place.v_head, first_key, k_len if EDGE else None, config.KEYS, column, WIDTH, config.v.SIZE
            )
            if tile.dtype == tl.float32 and not config.FP32:
                tile = to_bf16(tile)
            if EDGE and config.RAGGED and isinstance(v, tl.tensor_descriptor):  # a weight of 0 does not stop a NaN
                tile = tl.where((first_key + tl.arange(0, config.KEYS) < k_len)[:, None], tile, tl.zeros_like(tile))
        parts += (tile,)
    return parts
