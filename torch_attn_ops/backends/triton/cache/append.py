"""New keys and values into the caches."""

import triton
import triton.language as tl

from ..e4m3 import narrow, widen
from ..launch import writes
from ..memory import Channels, Strided
from ..names import named
from ..rotary import ROWS, turned_rows
from ..rows import Rows, factor_of, load_rows, rows_of, starts_of, store_rows
from ..sequences import Lengths
from ..turning import Rotary
from .pages import Cache, Paging, pages_of, slots_of
from .survey import ROW, SOUND, recorded


@writes("k_cache", "v_cache")
@triton.jit(do_not_specialize=(*Paging._fields[1:], "batch", "kv_heads", "new_len"), repr=named("append", "k", "v"))
def append(
    k: "Strided | None",
    v: "Strided | None",
    k_cache: "Cache | None",
    v_cache: "Cache | None",
    k_descale: "Strided | None",
    v_descale: "Strided | None",
    rotary: "Rotary | None",
    rotary_seqlens: "tl.tensor | None",
    records: tl.tensor,
    seqlens: tl.tensor,
    lengths: Lengths,
    table: "tl.tensor | None",
    table_stride: tl.tensor,
    page_size: tl.tensor,
    multiplier: tl.tensor,
    shift: tl.tensor,
    batch: tl.tensor,
    kv_heads: tl.tensor,
    new_len: tl.tensor,
    k_cut: Channels,
    v_cut: Channels,
) -> None:
    paging = Paging(table, table_stride, page_size, multiplier, shift)
    rows = rows_of(tl.program_id(0), lengths, batch, kv_heads, new_len, ROWS)
    wanted = rows.owned & (recorded(records, SOUND, rows.sequence, batch) != 0)
    positions = tl.load(seqlens + rows.sequence) + rows.index
    pages = pages_of(paging, recorded(records, ROW, rows.sequence, batch), positions, wanted)
    if k is not None and k_cache is not None:
        slots = slots_of(k_cache, paging, pages, rows.head, positions)
        _store(k, slots, k_cache.channel_stride, k_descale, rotary, rotary_seqlens, rows, wanted, k_cut)
    if v is not None and v_cache is not None:
        slots = slots_of(v_cache, paging, pages, rows.head, positions)
        _store(v, slots, v_cache.channel_stride, v_descale, None, None, rows, wanted, v_cut)


@triton.jit
def _store(
    new: Strided,
    slots: tl.tensor,
    channel_stride: tl.tensor,
    descale: "Strided | None",
    rotary: "Rotary | None",
    rotary_seqlens: "tl.tensor | None",
    rows: Rows,
    wanted: tl.tensor,
    cut: Channels,
) -> None:
    STORED: tl.constexpr = slots.dtype.element_ty
    sources = starts_of(new, rows.sequence, rows.head, rows.token)
    for part in range(cut.PARTS):
        column = part * cut.WIDTH
        tile = load_rows(sources, wanted, column, cut.WIDTH, cut.SIZE)
        if rotary is None:
            wide = widen(tile, tl.float32)
        else:
            positions = tl.load(rotary_seqlens + rows.sequence).to(tl.int64) + rows.index
            wide = turned_rows(tile, sources, rotary, positions, wanted, column)
        if tile.dtype != STORED:
            tile = narrow(tl.div_rn(wide, factor_of(descale, rows.sequence, rows.head)[:, None]), STORED)
        elif rotary is not None:
            turns = tl.arange(0, cut.WIDTH) + column < 2 * rotary.PAIRS
            tile = tl.where(turns[None, :], narrow(wide, STORED), tile)
        store_rows(slots, wanted, column, cut.SIZE, tile, channel_stride)
