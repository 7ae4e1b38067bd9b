"""The host's side of a call on a cache. Nothing here depends on a length or a page id."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ....meta.cache import CacheCall, CacheTensors, query_rotary
from ....meta.device import Capabilities
from ....meta.rotary import RotaryTensors
from ....meta.symbols import cached, example, least, most, surely
from ...limits import MAX_LENGTH
from ..bounds import window
from ..config import Config, Traits, configure, weight_shift
from ..e4m3 import as_bytes
from ..launch import launch
from ..memory import Strided, channels
from ..rotary import ROWS, tables_of, turn_tokens
from ..rows import laid_out, per_head, row_blocks
from ..sequences import Lengths
from ..terms import softcap_of
from ..tiles import Tiles
from . import tiles as tuning
from .append import append
from .attend import Reading, attend
from .merge import merge, partial_width
from .pages import cache_of, divisor
from .survey import FIELDS, MAX_PIECES, Cutting, Given, Sizes, survey

_OPERANDS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class _Plan(NamedTuple):
    """All of the launches that does not depend on pointers and strides."""

    tiles: Tiles
    config: Config
    reading: Reading
    sizes: Sizes
    cutting: Cutting
    right: int


@cached
def _plan(call: CacheCall, device: Capabilities, alibi: bool) -> _Plan:
    tiles = tuning.cache_tiles(call, device)
    config = configure(call, tiles, Traits(key_mask=False, additive=False, alibi=alibi, has_used=True, remainder=False))
    positive = call.softmax_scale > 0 and call.cache_dtype != torch.float8_e4m3fn
    config = config._replace(POSITIVE_SCALE=tl.constexpr(positive), LEFT=tl.constexpr(True))
    whole_v = channels(call.value_dim, config.VALUE_WIDTH.value)
    reading = Reading(tl.constexpr(_OPERANDS[call.out_dtype]), tl.constexpr(call.aligned_caches), whole_v)
    left, right, _ = window(call)
    left = most(call.q_len, call.k_len) if left is None else left
    turning = call.rotary_positions, int(call.queries_advance)
    sizes = Sizes(call.batch, call.q_len, call.new_len, call.k_len, call.rows, *turning, left)
    cutting = _cutting(call, device, tiles, config.SLICES.value, least(left + right + tiles.queries, call.k_len))
    return _Plan(tiles, config, reading, sizes, cutting, right)


def _cutting(call: CacheCall, device: Capabilities, tiles: Tiles, slices: int, reach: int) -> Cutting:
    group, key_tiles = call.heads // call.kv_heads, -(-reach // tiles.keys)
    if call.layout == "packed":
        tokens, row_tiles = call.q_len, call.q_len * group // tiles.queries + call.batch
    else:
        tokens, row_tiles = call.batch * call.q_len, call.batch * most(-(-call.q_len * group // tiles.queries), 1)
    splits, wanted, fewest = least(call.num_splits, key_tiles, MAX_PIECES.value), 0, tuning.LEAST_KEYS // tiles.keys
    if call.num_splits:
        jobs, partials = row_tiles * splits, 0 if surely(splits == 1) else tokens * splits
    else:
        shares = key_tiles // fewest
        if not surely(shares < 2):
            programs = (device.multiprocessors or 2) * tuning.PROGRAMS_A_MULTIPROCESSOR  # the interpreter splits too
            wanted = programs // (call.kv_heads * slices)
        jobs = row_tiles + least(wanted, row_tiles * most(shares - 1, 0))
        partials = least(wanted * call.q_len, wanted * tiles.queries // group, tokens * shares)
    return Cutting(group, tiles.queries, tiles.keys, reach, splits, wanted, fewest, jobs, partials)


def append_and_attend(
    call: CacheCall, device: Capabilities, tensors: CacheTensors, out: Tensor | None, lse: Tensor | None
) -> None:
    plan = _plan(call, device, tensors.alibi_slopes is not None)
    table = tensors.page_table
    paging = (None, 0, *divisor(1)) if table is None else (table, table.stride(0), *divisor(call.page_size))
    records = tensors.cache_seqlens.new_empty(FIELDS, call.batch + 1)
    rotary_seqlens = tensors.rotary_seqlens if call.rotary_dim else None
    launch(
        survey,
        device,
        1 if table is None else 1 + call.batch,
        records,
        Given(tensors.cache_seqlens, tensors.cache_batch_idx, tensors.cache_leftpad, rotary_seqlens),
        Lengths(tensors.cu_seqlens_q),
        Lengths(tensors.cu_seqlens_k_new),
        *(*paging[:2], call.pages, call.page_size),
        *plan.sizes,
        *plan.cutting,
        num_warps=8,
    )
    if tensors.k is not None or tensors.v is not None:
        _append(call, device, tensors, records, paging)
    if out is not None:
        _attend(call, device, plan, tensors, records, paging, out, lse)


def _append(
    call: CacheCall, device: Capabilities, tensors: CacheTensors, records: Tensor, paging: tuple[Any, ...]
) -> None:
    rotary = None if tensors.k is None else tables_of(tensors.rotary_cos, tensors.rotary_sin, call.rotary_interleaved)
    caches = tensors.k_cache, tensors.v_cache
    launch(
        append,
        device,
        row_blocks(call.new_layout, call.batch, call.kv_heads, call.new_len, ROWS.value),
        *(None if new is None else laid_out(as_bytes(new), call.new_layout) for new in (tensors.k, tensors.v)),
        *(None if cache is None else cache_of(as_bytes(cache), call.cache_layout) for cache in caches),
        per_head(tensors.k_descale),
        per_head(tensors.v_descale),
        rotary,
        None if rotary is None else tensors.rotary_seqlens,
        records,
        tensors.cache_seqlens,
        Lengths(tensors.cu_seqlens_k_new),
        *paging,
        *(call.batch, call.kv_heads, call.new_len),
        channels(call.head_dim),
        channels(call.value_dim),
    )


def _turned_queries(call: CacheCall, device: Capabilities, tensors: CacheTensors) -> Tensor:
    q, cos, sin = tensors.q, tensors.rotary_cos, tensors.rotary_sin
    if cos is None or sin is None or not call.rotary_dim:
        return q
    turned = q.new_empty((*q.shape[:-1], -(-call.head_dim // 16) * 16), dtype=call.out_dtype)  # with aligned rows
    sources = RotaryTensors(q, cos, sin, tensors.rotary_seqlens, tensors.cu_seqlens_q)
    turn_tokens(query_rotary(call), device, sources, turned, call.queries_advance)
    return turned


def _attend(
    call: CacheCall,
    device: Capabilities,
    plan: _Plan,
    tensors: CacheTensors,
    records: Tensor,
    paging: tuple[Any, ...],
    out: Tensor,
    lse: Tensor | None,
) -> None:
    def readable(tensor: Any) -> Any:
        return tensor if device.fp8 else as_bytes(tensor)

    if lse is None:  # cheaper than compiling a second kernel
        lse = out.new_empty(out.shape[:-1], dtype=torch.float32)
    width = partial_width(call.value_dim)
    sums = lse.new_empty(most(plan.cutting.partials, 1) * call.heads * width)
    results = Strided(sums, 0, width, call.heads * width), laid_out(out, call.layout), lse, tensors.sinks
    lse_batch_stride = 0 if call.layout == "packed" else call.heads * call.q_len
    sizes = lse_batch_stride, call.batch, call.heads, call.kv_heads, call.q_len
    shift = weight_shift(call, MAX_LENGTH)  # not the capacity, which a page table's width makes depend on the batch
    launch(
        attend,
        device,
        plan.cutting.jobs * call.kv_heads * plan.config.SLICES.value,
        laid_out(readable(_turned_queries(call, device, tensors)), call.layout),
        None if tensors.qv is None else laid_out(readable(tensors.qv), call.layout),
        cache_of(readable(tensors.k_cache), call.cache_layout),
        cache_of(readable(tensors.v_cache), call.cache_layout),
        *map(per_head, (tensors.q_descale, tensors.k_descale, tensors.v_descale, tensors.alibi_slopes)),
        softcap_of(call),
        *results,
        records,
        *paging,
        *sizes,
        *(plan.cutting.jobs, plan.sizes.left, plan.right, float(call.softmax_scale), shift),
        plan.config,
        plan.reading,
        num_warps=plan.tiles.warps,
        num_stages=plan.tiles.stages,
    )
    # A few rows can have many pieces each, and many rows cannot.
    shape = call.layout, call.batch, call.heads, call.q_len
    rows = 1 if example(row_blocks(*shape, 16)) <= device.multiprocessors else 16
    cut = channels(call.value_dim)
    launch(
        merge,
        device,
        row_blocks(*shape, rows) * cut.PARTS.value,
        *results,
        per_head(tensors.v_descale),
        records,
        Lengths(tensors.cu_seqlens_q),
        *sizes,
        shift,
        rows,
        plan.config.OUT_MAX,
        cut,
    )
