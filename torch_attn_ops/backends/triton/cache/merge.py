"""From running sums to results: at once for a sequence of one piece, and else in a last pass over its pieces.

A piece's row of partial sums holds its weighted values, then its top, its total and its unit. Kept apart, the top and
the total lose nothing to each other's size, as they would in an lse.
"""

import triton
import triton.language as tl

from ..launch import writes
from ..memory import Channels, Strided
from ..names import named
from ..queries import Parts
from ..rows import Rows, factor_of, rows_of, starts_of, store_rows
from ..sequences import Lengths
from ..softmax import exponents, log_sum, weigh, within_range
from ..terms import join_sink
from .survey import FIRST_PARTIAL, PIECES, QUERIES, SOUND, recorded


def partial_width(value_dim: int) -> int:
    return -(-(value_dim + 3) // 4) * 4  # rows stay 16-byte aligned


@triton.jit
def write_partials(
    starts: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    unit: tl.tensor,
    weighted: Parts,
    first_channel: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    for part in tl.static_range(len(weighted)):
        store_rows(starts, wanted, first_channel + part * weighted[part].shape[1], SIZE, weighted[part])
    tl.store(starts + SIZE, top, wanted)
    tl.store(starts + SIZE + 1, total, wanted)
    tl.store(starts + SIZE + 2, unit, wanted)


@triton.jit
def write_results(
    out: Strided,
    lse: Strided,
    sinks: "tl.tensor | None",
    rows: Rows,
    wanted: tl.tensor,
    top_score: tl.tensor,
    total: tl.tensor,
    descale: tl.tensor,
    weighted: Parts,
    first_channel: tl.tensor,
    weight_shift: tl.tensor,
    SIZE: tl.constexpr,
    OUT_MAX: tl.constexpr,
) -> None:
    empty = total == 0
    logs = tl.where(empty, -float("inf"), log_sum(top_score, total * tl.exp2(-weight_shift), exponents(1.0, 0.0)))
    gain = descale + tl.zeros_like(total)
    if sinks is not None:
        logs, share = join_sink(logs, tl.load(sinks + rows.head))
        gain *= share
    starts = starts_of(out, rows.sequence, rows.head, rows.token)
    for part in tl.static_range(len(weighted)):
        result = within_range(weighted[part] * (1 / total)[:, None], weighted[part], OUT_MAX) * gain[:, None]
        column = first_channel + part * result.shape[1]
        store_rows(starts, wanted, column, SIZE, tl.where(empty[:, None], 0.0, result))
    tl.store(starts_of(lse, rows.sequence, rows.head, rows.token), logs, wanted)


@writes("out", "lse")
@triton.jit(do_not_specialize=("lse_batch_stride", "batch", "heads", "kv_heads", "q_len"), repr=named("merge", "out"))
def merge(
    partials: Strided,
    out: Strided,
    lse: tl.tensor,
    sinks: "tl.tensor | None",
    v_descale: "Strided | None",
    records: tl.tensor,
    lengths: Lengths,
    lse_batch_stride: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    q_len: tl.tensor,
    weight_shift: tl.tensor,
    ROWS: tl.constexpr,
    OUT_MAX: tl.constexpr,
    cut: Channels,
) -> None:
    """Writes the rows that `attend` did not: of split sequences, of faulty ones (NaN), and of none (zeros)."""
    STEP: tl.constexpr = 32 // ROWS  # pieces at a time
    rows = rows_of(tl.program_id(0) // cut.PARTS, lengths, batch, heads, q_len, ROWS)
    faulty = rows.owned & (recorded(records, SOUND, rows.sequence, batch) == 0)
    pieces = recorded(records, PIECES, rows.sequence, batch)
    split = rows.owned & ~faulty & (pieces > 1)
    wanted = rows.exists & (split | faulty | ~rows.owned)
    if tl.max(wanted.to(tl.int32)) == 0:
        return

    pieces = tl.where(split, pieces, 0)
    queries = recorded(records, QUERIES, rows.sequence, batch)
    first = recorded(records, FIRST_PARTIAL, rows.sequence, batch) + rows.index
    unit = tl.load(starts_of(partials, 0, rows.head, first) + cut.SIZE + 2, split, other=1.0)
    column = tl.program_id(0) % cut.PARTS * cut.WIDTH
    columns = (tl.arange(0, cut.WIDTH) + column)[None, None, :]
    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.where(faulty, float("nan"), 0.0)
    weighted = tl.zeros((ROWS, cut.WIDTH), tl.float32)
    for first_piece in range(0, tl.max(pieces), STEP):
        piece = first_piece + tl.arange(0, STEP)[None, :]
        exists = piece < pieces[:, None]
        starts = starts_of(partials, 0, rows.head[:, None], first[:, None] + piece * queries[:, None])
        pointers = tl.multiple_of(starts[:, :, None] + columns, (16, 16, 16))
        sums = tl.load(pointers, exists[:, :, None] & (columns < cut.SIZE), other=0.0)
        totals = tl.load(starts + cut.SIZE + 1, exists, other=0.0)
        tops = tl.load(starts + cut.SIZE, exists, other=-float("inf"))
        weights, decay, top = weigh(tops, None, top, exponents(unit, 0.0), None)
        total = tl.fma(total, decay, tl.sum(weights * totals, 1))
        weighted = tl.fma(weighted, decay[:, None], tl.sum(weights[:, :, None] * sums, 1))

    descale = factor_of(v_descale, rows.sequence, rows.head // (heads // kv_heads))
    logs = Strided(lse, lse_batch_stride, q_len, tl.full((), 1, tl.int32))
    write_results(
        out, logs, sinks, rows, wanted, top * unit, total, descale, (weighted,), column, weight_shift, cut.SIZE, OUT_MAX
    )
