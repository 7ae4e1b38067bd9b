"""The rotary embedding of a whole tensor: the `rotary` op, and the queries of a call on a cache."""

import triton
import triton.language as tl
from torch import Tensor

from ...meta import rotary as meta
from ...meta.device import Capabilities
from .e4m3 import as_bytes, narrow, widen
from .launch import launch, writes
from .memory import Channels, Strided, channels
from .names import named
from .rows import laid_out, load_rows, row_blocks, rows_of, starts_of, store_rows
from .sequences import Lengths
from .turning import Rotary, load_partners, turned

ROWS = tl.constexpr(32)


def tables_of(cos: Tensor | None, sin: Tensor | None, interleaved: bool, inverse: bool = False) -> Rotary | None:
    """None if no channel turns."""
    if cos is None or sin is None or cos.shape[1] == 0:
        return None
    cos_rows, sin_rows = (Strided(as_bytes(table), 0, 0, table.stride(0)) for table in (cos, sin))
    return Rotary(cos_rows, sin_rows, tl.constexpr(cos.shape[1]), tl.constexpr(interleaved), tl.constexpr(inverse))


def turn_tokens(
    rotary: meta.Rotary, device: Capabilities, tensors: meta.RotaryTensors, out: Tensor, advance: bool = True
) -> None:
    """Unless they `advance`, a sequence's tokens all turn at its first position."""
    launch(
        turn_rows,
        device,
        row_blocks(rotary.layout, rotary.batch, rotary.heads, rotary.tokens, ROWS.value),
        laid_out(as_bytes(tensors.x), rotary.layout),
        laid_out(out, rotary.layout),
        tables_of(tensors.cos, tensors.sin, rotary.interleaved, rotary.inverse),
        tensors.offsets,
        Lengths(tensors.cu_seqlens),
        *(rotary.batch, rotary.heads, rotary.tokens, rotary.positions, int(advance)),
        channels(rotary.dim),
    )


@triton.jit
def turned_rows(
    tile: tl.tensor, starts: tl.tensor, rotary: Rotary, positions: tl.tensor, wanted: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """In fp32. The tile was loaded from the rows at `starts`. The tables must have the wanted rows' positions."""
    partners = None
    if not rotary.INTERLEAVED:
        columns = tl.arange(0, tile.shape[1])[None, :] + column
        partners = load_partners(starts[:, None], wanted[:, None], columns, rotary.PAIRS)
    cos, sin = starts_of(rotary.cos, 0, 0, positions[:, None]), starts_of(rotary.sin, 0, 0, positions[:, None])
    return turned(widen(tile, tl.float32), partners, rotary, cos, sin, wanted[:, None], column)


@writes("out")
@triton.jit(do_not_specialize=("batch", "heads", "tokens", "positions", "advance"), repr=named("rotary", "out"))
def turn_rows(
    x: Strided,
    out: Strided,
    rotary: "Rotary | None",
    offsets: "tl.tensor | None",
    lengths: Lengths,
    batch: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    advance: tl.tensor,
    cut: Channels,
) -> None:
    OUT: tl.constexpr = out.base.dtype.element_ty
    rows = rows_of(tl.program_id(0), lengths, batch, heads, tokens, ROWS)
    position = (rows.index * advance).to(tl.int64)
    if offsets is not None:
        position += tl.load(offsets + rows.sequence)
    listed = (position >= 0) & (position < positions)
    sources = starts_of(x, rows.sequence, rows.head, rows.token)
    targets = starts_of(out, rows.sequence, rows.head, rows.token)
    for part in range(cut.PARTS):
        column = part * cut.WIDTH
        tile = load_rows(sources, rows.owned, column, cut.WIDTH, cut.SIZE)
        result = widen(tile, OUT)
        if rotary is not None:
            wide = turned_rows(tile, sources, rotary, position, rows.owned & listed, column)
            wide = tl.where(listed[:, None], wide, float("nan"))
            turns = rows.owned[:, None] & (tl.arange(0, cut.WIDTH) + column < 2 * rotary.PAIRS)[None, :]
            result = tl.where(turns, narrow(wide, OUT), result)
        store_rows(targets, rows.exists, column, cut.SIZE, result, 1)
