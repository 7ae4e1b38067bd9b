"""One step of the backward loop: a tile of queries meets a tile of keys, and adds to the sums that the program owns.

Tiles of scores have a row for each query, as in the forward. The KEYS role multiplies them the other way round, so that
P.T and dS.T are in the registers from which the tensor cores take them; its transposes move nothing.
"""

import triton
import triton.language as tl

from ..bounds import hide, sees_a_key, transposed
from ..config import Config
from ..dropout import kept
from ..formats import KEY_BLOCK
from ..masks import apply_mask, key_bias, mask_tile
from ..memory import Channels, Stream, load_channels
from ..products import add_product, to_bf16
from ..queries import Parts
from ..softmax import LOG2_E, excess
from ..terms import add_alibi, scaled, slope_of, squashed
from .problem import KEYS, MASK, QUERIES, Inputs, Operands, Place, Role
from .tables import Rounding, Softmax, load_rounding, load_softmax
from .tokens import Tokens, load_part


@triton.jit
def slice_start(cut: Channels, own: Channels, role: Role) -> tl.tensor:
    """The first of the channels that this program sums. Slices may overlap."""
    start = 0
    if own.PARTS < cut.PARTS:
        start = tl.minimum(tl.program_id(0) % role.SLICES * own.PARTS, cut.PARTS - own.PARTS) * cut.WIDTH
    return start


@triton.jit
def step(
    sums: Parts,
    inputs: Inputs,
    place: Place,
    held: "tuple[Parts, Parts] | None",
    first_row: tl.tensor,
    first_key: tl.tensor,
    mixed: "tl.tensor | None",
    config: Config,
    role: Role,
    EDGE: tl.constexpr,
) -> Parts:
    """`sums` holds the parts of dQ, or those of dK and then dV, or one tile of dS. `held` are the own tile's factors.

    Unless this is an EDGE, the visited tile is whole. The own one need not be: what its other tokens get stays in
    their rows of the sums. `mixed` is as in the forward.
    """
    bounds, rows, columns = place.bounds, tl.arange(0, config.QUERIES), tl.arange(0, config.KEYS)
    seeing = sees_a_key(bounds, first_row + rows) if EDGE or role.OWNS != KEYS else None
    existing = first_key + columns < bounds.k_len if EDGE or role.OWNS == KEYS else None
    queries = Tokens(place.head, first_row, rows, seeing)
    keys = Tokens(place.factor_head, first_key, columns, existing)
    if EDGE:
        factors = inputs.factors
    elif role.OWNS == KEYS:
        factors = Operands(inputs.streams[0], inputs.factors.k, inputs.factors.v, inputs.streams[1])
    else:
        factors = Operands(inputs.factors.q, inputs.streams[0], inputs.streams[1], inputs.factors.grad_out)
    mask = None
    if config.KEY_MASK:
        mask = key_bias(inputs.mask, place.head, first_key, config.KEYS)
    elif inputs.mask is not None:
        mask = mask_tile(
            inputs.mask, place.head, bounds, first_row, first_key, mixed, config.QUERIES, config.KEYS, role.OWNS != KEYS
        )

    softmax, rounding = load_softmax(inputs.tables, place.flat_row + first_row, seeing, config.QUERIES), None
    if config.QUANTIZED:
        rounding = load_rounding(inputs.tables, place.flat_row + first_row, seeing, config.QUERIES)

    products = _products(factors.q, queries, factors.k, keys, held, 0, config.qk, config, role)
    SHORTCUT: tl.constexpr = role.SHORTCUT and not EDGE
    powers, bend = _exponents(
        products, softmax, rounding, mask, mixed, inputs, place, queries, first_key, config, SHORTCUT
    )
    if EDGE and role.OWNS == KEYS:  # a thread holds a few keys and many queries
        powers = hide(powers.T, transposed(bounds), first_key + columns, first_row, True).T
    elif EDGE:
        powers = hide(powers, bounds, first_row + rows, first_key, config.LEFT)
    weights = tl.exp2(powers)

    slopes = _products(factors.grad_out, queries, factors.v, keys, held, 1, config.v, config, role)  # dP
    if rounding is not None:
        slopes = tl.fma(slopes, rounding.grad_scale[:, None], rounding.center[:, None])
    left = weights
    if inputs.dropout is not None:
        stays = kept(
            inputs.dropout, place.sequence, place.head.index, first_row, first_key, config.QUERIES, config.KEYS
        )
        left, slopes = tl.where(stays, weights, 0.0), tl.where(stays, slopes * inputs.dropout.gain, 0.0)
    grad_scores = weights * (slopes - softmax.delta[:, None])

    if role.OWNS == MASK:
        result = (sums[0] + tl.where(queries.wanted[:, None], grad_scores, 0.0),)
    else:
        if inputs.terms.softcap is not None:
            grad_scores *= bend
        # Converted after the first product has started, an operand can make ptxas serialize them all.
        GIVEN: tl.constexpr = inputs.tensors.q.base.dtype.element_ty
        DTYPE: tl.constexpr = tl.bfloat16 if GIVEN.is_fp32() and not config.FP32 else GIVEN
        left, grad_scores = left.to(DTYPE), grad_scores.to(DTYPE)
        # When exact and not sliced these are the loads of the products above, and the compiler shares them.
        terms = inputs.tensors if config.QUANTIZED else factors
        if role.OWNS == QUERIES:
            keys = Tokens(place.k_head, first_key, columns, existing)
            means = inputs.scales.key_mean if inputs.terms.softcap is None else None
            result = _added(sums, 0, grad_scores, terms.k, keys, means, place, config.qk, role.qk, config, role)
        else:
            by_values = _added(
                sums, role.qk.PARTS, left.T, terms.grad_out, queries, None, place, config.v, role.v, config, role
            )
            result = _added(sums, 0, grad_scores.T, terms.q, queries, None, place, config.qk, role.qk, config, role)
            result += by_values
    return result


@triton.jit
def _products(
    by_query: "Stream",
    queries: Tokens,
    by_key: "Stream",
    keys: Tokens,
    held: "tuple[Parts, Parts] | None",
    WHICH: tl.constexpr,
    cut: Channels,
    config: Config,
    role: Role,
) -> tl.tensor:
    """by_query @ by_key.T, summed in the forward's order, so that the scores have its bits."""
    # An fp32 product's terms would be summed in another order if its operands changed places.
    TURNED: tl.constexpr = role.OWNS == KEYS and not config.FP32
    if held is not None:
        products: tl.tensor = None
        for part in tl.static_range(cut.PARTS):
            if role.OWNS == KEYS:
                rows, columns = load_part(by_query, queries, part * cut.WIDTH, cut, config.QUANTIZED), held[WHICH][part]
            else:
                rows, columns = held[WHICH][part], load_part(by_key, keys, part * cut.WIDTH, cut, config.QUANTIZED)
            products = add_product(columns, rows.T, products) if TURNED else add_product(rows, columns.T, products)
    else:
        products = tl.zeros((config.KEYS, config.QUERIES) if TURNED else (config.QUERIES, config.KEYS), tl.float32)
        for part in range(cut.PARTS):
            rows = load_part(by_query, queries, part * cut.WIDTH, cut, config.QUANTIZED)
            columns = load_part(by_key, keys, part * cut.WIDTH, cut, config.QUANTIZED)
            products = add_product(columns, rows.T, products) if TURNED else add_product(rows, columns.T, products)
    return products.T if TURNED else products


@triton.jit
def _exponents(
    products: tl.tensor,
    softmax: Softmax,
    rounding: "Rounding | None",
    mask: "tl.tensor | None",
    mixed: "tl.tensor | None",
    inputs: Inputs,
    place: Place,
    queries: Tokens,
    first_key: tl.tensor,
    config: Config,
    SHORTCUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """log2(P) before the bounds hide any, and the softcap's derivative."""
    terms = inputs.terms
    gain, removed, bend = tl.full((1,), 1.0, tl.float32) * inputs.scale, tl.zeros((1,), tl.float32), 1.0
    if rounding is not None:
        row_scale = rounding.query_scale
        key_scale = tl.load(inputs.scales.key_scale + place.form_block + first_key // KEY_BLOCK)
        gain, removed = row_scale * inputs.scale * key_scale, rounding.removed
    if SHORTCUT:
        powers = tl.fma(products, (gain * LOG2_E)[:, None], softmax.offset[:, None])
    else:
        # Each branch rounds as the forward did for a row's top score, or a large lse would not cancel.
        lse = softmax.lse[:, None]
        if config.TRUE_SCORES:
            if terms.softcap is None:
                scores = scaled(products, gain, removed, None, config.FP32)
            else:
                scores = squashed(products, gain, removed, terms.softcap, config.FP32)
                scores, bend = scores * terms.softcap, tl.fma(-scores, scores, 1.0)
            if terms.slopes is not None:
                aligned = queries.first + place.bounds.diagonal - first_key + queries.offsets
                scores = add_alibi(scores, slope_of(terms, place.sequence, place.head.index), aligned)
            if config.ADDITIVE:
                scores = apply_mask(scores, mask, mixed, True)
            if config.QUANTIZED and terms.softcap is None:
                scores += removed[:, None]
            logs = scores - lse
        elif config.QUANTIZED:
            UNIT: tl.constexpr = config.products.UNIT
            logs = products * (1 / UNIT) * key_scale * row_scale[:, None] * inputs.scale * UNIT + removed[:, None] - lse
        else:
            logs = excess(products, inputs.scale, lse)
        logs -= softmax.remainder[:, None]
        powers = tl.minimum(logs * LOG2_E, 0.0, propagate_nan=tl.PropagateNan.ALL)
    if mask is not None and not config.ADDITIVE:
        powers = apply_mask(powers, mask, mixed, False)
    return powers, bend


@triton.jit
def _added(
    sums: Parts,
    FIRST: tl.constexpr,
    weights: tl.tensor,
    tensor: "Stream",
    tokens: Tokens,
    means: "tl.tensor | None",
    place: Place,
    cut: Channels,
    own: Channels,
    config: Config,
    role: Role,
) -> Parts:
    """The sums from FIRST onward, plus weights @ (tensor - means), in this program's channels."""
    result: Parts = ()
    for part in tl.static_range(own.PARTS):
        column = slice_start(cut, own, role) + part * cut.WIDTH
        tile = load_part(tensor, tokens, column, cut)
        if means is not None:
            centered = tile.to(tl.float32) - load_channels(means, place.channel_row, column, cut)[None, :]
            if config.KEY_MASK:  # as in the form, the keys that it hides may hold anything
                centered = tl.where(tl.abs(centered) < float("inf"), centered, 0.0)
            tile = centered.to(tile.dtype)
        if tile.dtype != weights.dtype:
            tile = to_bf16(tile)
        result += (add_product(weights, tile, sums[FIRST + part]),)
    return result
