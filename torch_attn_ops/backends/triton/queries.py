"""Q into its quantized form: in the attention kernel's prologue, or in a pass of its own with the same bits."""

from typing import TypeAlias

import triton
import triton.language as tl

from ...meta.quantized import QuantizedQueries
from .formats import ENTRY, code_scale, hadamard, in_key_order, key_slots, rotate, rotate_vector, to_codes
from .launch import writes
from .memory import Channels, Head, load_channels
from .names import named
from .sources import Source, read_part

Parts: TypeAlias = tl.tuple  # of a tile for each part of the channels


@triton.jit
def quantize_rows(parts: Parts, CODES: tl.constexpr) -> tuple[Parts, tl.tensor]:
    """The codes of each part of some rows, and each row's scale."""
    WIDTH: tl.constexpr = parts[0].shape[1]
    # The two permutations cancel, and leave each channel in the thread that feeds it back to the tensor cores.
    matrix = hadamard(key_slots(WIDTH))
    rotated = [rotate(part, matrix) for part in parts]
    largest = tl.max(tl.abs(rotated[0]), 1)
    for index in tl.static_range(1, len(parts)):
        largest = tl.maximum(largest, tl.max(tl.abs(rotated[index]), 1), propagate_nan=tl.PropagateNan.ALL)
    scale, multiplier = code_scale(largest, WIDTH, CODES)
    return [in_key_order(to_codes(part, multiplier[:, None], CODES)) for part in rotated], scale


@triton.jit
def times_mean(
    parts: Parts, row_scale: "tl.tensor | None", means: tl.tensor, channel_row: tl.tensor, cut: Channels
) -> tl.tensor:
    """Each query's product with K's mean. With a `row_scale`, the parts are codes."""
    product = tl.zeros((parts[0].shape[0],), tl.float32)
    for part in tl.static_range(cut.PARTS):
        mean = load_channels(means, channel_row, part * cut.WIDTH, cut)
        tile = parts[part].to(tl.float32)
        if row_scale is not None:
            tile, mean = tile * row_scale[:, None], rotate_vector(mean) * (1 / (ENTRY * cut.WIDTH**0.5))
        product += tl.sum(tile * mean[None, :], 1)
    return product


@writes("form")
@triton.jit(do_not_specialize=("heads", "q_len"), repr=named("quantize_q", "q"))
def write_queries(
    q: Source, form: QuantizedQueries, heads: tl.tensor, q_len: tl.tensor, ROWS: tl.constexpr, cut: Channels
) -> None:
    q_tiles = tl.cdiv(q_len, ROWS)
    flat_head, first_row = tl.program_id(0) // q_tiles, tl.program_id(0) % q_tiles * ROWS
    head = Head(flat_head // heads, flat_head % heads, 0)
    parts: Parts = ()
    for part in tl.static_range(cut.PARTS):
        parts += (read_part(q, head, first_row, q_len, ROWS, part * cut.WIDTH, cut),)
    codes, scale = quantize_rows(parts, tl.int8)
    exists = first_row + tl.arange(0, ROWS) < q_len
    rows = flat_head.to(tl.int64) * q_len + first_row + tl.arange(0, ROWS)
    tl.store(form.scale + rows, scale, exists)
    data = form.data + rows[:, None] * (cut.PARTS * cut.WIDTH) + tl.arange(0, cut.WIDTH)[None, :]
    for part in tl.static_range(cut.PARTS):
        tl.store(data + part * cut.WIDTH, codes[part], exists[:, None])
