"""The ROWS role: what the others need to know of each query."""

import triton
import triton.language as tl

from ..bounds import sees_a_key
from ..config import Config
from ..e4m3 import widen
from ..formats import FP8_MAX, SMALLEST_RANGE
from ..memory import Strided, load_channels, store_tile
from ..queries import quantize_rows, times_mean
from ..softmax import LOG2_E
from .problem import Inputs, Place, Results, Role
from .tables import Rounding, Softmax, store_numbers
from .tokens import Tokens, load_part, load_parts

# Up to this size of lse, folding all of a row's terms into one offset costs P less than rounding it to fp16 does.
MODERATE = tl.constexpr(1024.0)
SMALLEST_NORMAL_CODE = tl.constexpr(2.0**-6)


@triton.jit
def prepare_rows(
    inputs: Inputs,
    results: Results,
    cleaned: "Strided | None",
    place: Place,
    first_row: tl.tensor,
    config: Config,
    role: Role,
) -> None:
    """A mask can empty any row, so under one dO is copied to `cleaned` without such rows."""
    tables, first, rows = inputs.tables, place.flat_row + first_row, first_row + tl.arange(0, config.QUERIES)
    at, exists = place.flat_row + rows, rows < place.q_room
    lse = tl.load(results.lse + at, exists, other=-float("inf"))
    live = sees_a_key(place.bounds, rows) & (lse != -float("inf"))
    remainder, grad_lse = tl.load(results.remainder + at, live, other=0.0), tl.zeros_like(lse)
    if results.grad_lse is not None:
        grad_lse = tl.load(results.grad_lse + at, lse != -float("inf"), other=0.0)
    tokens = Tokens(place.head, first_row, tl.arange(0, config.QUERIES), live)

    removed = 0.0
    if config.QUANTIZED:
        query_scale, removed = _round_queries(inputs, place, tokens, config)
        grad_scale = _largest_gradient(inputs, results, place, tokens, config) * (1 / FP8_MAX)
    along_out, center = tl.zeros_like(lse), tl.zeros_like(lse)
    for part in range(config.v.PARTS):
        column = part * config.v.WIDTH
        grad = load_part(results.grad_out, tokens, column, config.v)
        if cleaned is not None:
            store_tile(cleaned, place.head, first_row, place.q_room, column, config.v.SIZE, grad)
        wide = grad.to(tl.float32)
        if config.QUANTIZED:
            wide = _round_gradient(wide, grad_scale[:, None], inputs, place, first_row, column, config)
            centers = load_channels(inputs.scales.value_center, place.channel_row, column, config.v)
            center += tl.sum(wide * centers[None, :], 1)
        along_out += tl.sum(wide * load_part(results.out, tokens, column, config.v).to(tl.float32), 1)
    delta = along_out - grad_lse

    offset = tl.where(live, (removed - lse - remainder) * LOG2_E, -float("inf"))
    store_numbers(tables.softmax, first, exists, Softmax(offset, delta, tl.where(live, lse, float("inf")), remainder))
    if tables.deltas is not None:
        tl.store(tables.deltas + at, delta, exists)
    if role.SHORTCUT:
        largest = tl.max(tl.where(live, tl.abs(lse) + tl.abs(removed), 0.0))
        tl.store(inputs.extreme + place.flat_head, 1, largest > MODERATE)
    if config.QUANTIZED:
        store_numbers(tables.rounding, first, exists, Rounding(query_scale, removed, grad_scale, center))
        total = grad_lse
        if inputs.terms.sinks is not None:
            total += tl.exp(tl.minimum(tl.load(inputs.terms.sinks + place.head.index) - lse - remainder, 0.0)) * delta
        tl.store(tables.totals + at, total, exists)


@triton.jit
def _round_queries(inputs: Inputs, place: Place, tokens: Tokens, config: Config) -> tuple[tl.tensor, tl.tensor]:
    """Writes the codes that the forward made in its prologue, and gives their scales and `removed`."""
    WIDTH: tl.constexpr = config.qk.WIDTH
    parts = load_parts(inputs.tensors.q, tokens, config.qk)
    removed = times_mean(parts, None, inputs.scales.key_mean, place.channel_row, config.qk) * inputs.scale
    codes, row_scale = quantize_rows(parts, tl.float8e4nv)
    for part in tl.static_range(config.qk.PARTS):
        store_tile(
            inputs.factors.q, place.head, tokens.first, place.q_room, part * WIDTH, config.qk.PARTS * WIDTH, codes[part]
        )
    return row_scale, removed


@triton.jit
def _largest_gradient(inputs: Inputs, results: Results, place: Place, tokens: Tokens, config: Config) -> tl.tensor:
    """In each row of dO times V's channel scales."""
    largest = tl.full((config.QUERIES,), SMALLEST_RANGE, tl.float32)
    for part in range(config.v.PARTS):
        column = part * config.v.WIDTH
        value_scale = load_channels(inputs.scales.value_scale, place.channel_row, column, config.v)[None, :]
        grad = load_part(results.grad_out, tokens, column, config.v).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(grad * value_scale), 1))
    return largest


@triton.jit
def _round_gradient(
    grad: tl.tensor,
    grad_scale: tl.tensor,
    inputs: Inputs,
    place: Place,
    first_row: tl.tensor,
    column: tl.tensor,
    config: Config,
) -> tl.tensor:
    """Writes the codes of a part of dO, and gives what they stand for."""
    value_scale = load_channels(inputs.scales.value_scale, place.channel_row, column, config.v)[None, :]
    codes = (grad * value_scale * (1 / grad_scale)).to(tl.float8e4nv)
    store_tile(inputs.factors.grad_out, place.head, first_row, place.q_room, column, config.VALUE_WIDTH, codes)
    rounded = widen(codes, tl.float32)
    # A channel of V that hardly varies has codes that underflow, and its center still needs its gradient.
    return tl.where(tl.abs(rounded) < SMALLEST_NORMAL_CODE, grad, rounded * grad_scale / value_scale)
