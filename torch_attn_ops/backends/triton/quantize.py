"""Launches the passes that write the quantized forms: of K and V for one call, or of one tensor that is staged."""

from typing import Any

import torch
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.quantized import (
    KEY_BLOCK,
    Extent,
    QuantizedKeys,
    QuantizedQueries,
    QuantizedValues,
    empty_keys,
    empty_values,
    key_blocks,
    stored_width,
)
from ...meta.staging import Form, Sources, Staging
from ...meta.symbols import cached, most
from ..masks import key_shares
from .chunks import MAX_CHUNKS, Rows, measure_chunks, quantize_chunks
from .launch import launch
from .memory import channels, strided
from .queries import write_queries
from .sequences import Lengths
from .sources import Source, source_of

_LEFT_OUT = Rows()
_QUERY_ROWS = 64


def quantize(
    call: Call, device: Capabilities, tensors: Tensors, *, zeroed: bool = False
) -> tuple[QuantizedKeys | None, QuantizedValues | None]:
    """The forms that the call's precision uses.

    Of e4m3 inputs, V's bytes are put in the form's order, and it has no scales. Unused blocks are left unwritten, but
    for those of V's codes if `zeroed`.
    """
    extent, keys, values, key_rows, value_rows = call.key_extent, None, None, _LEFT_OUT, _LEFT_OUT
    lengths, shares = Lengths(tensors.cu_seqlens_k, tensors.seqused_k), None
    if call.dtype != torch.float8_e4m3fn:
        shares = key_shares(tensors.attn_mask, lengths.used, call.batch, call.kv_heads, call.k_len)
        keys = empty_keys(extent, call.head_dim, torch.float8_e4m3fn if call.precision == "fp8" else torch.int8)
        key_rows = Rows(Source(strided(call.heads_first(tensors.k))), keys, channels(call.head_dim))
    if call.fp8_values:
        values = empty_values(extent, call.value_dim)
        if zeroed:
            values.data.zero_()
        value_rows = Rows(Source(strided(call.heads_first(tensors.v))), values, channels(call.value_dim))
    _write_chunks(device, extent, key_rows, value_rows, lengths, shares, measured=keys is not None)
    return keys, values


def write_form(staging: Staging, device: Capabilities, sources: Sources, form: Form) -> None:
    source, cut = source_of(staging, sources), channels(staging.dim)
    if isinstance(form, QuantizedQueries):
        programs = staging.batch * staging.heads * -(-staging.tokens // _QUERY_ROWS)
        launch(write_queries, device, programs, source, form, staging.heads, staging.tokens, _QUERY_ROWS, cut)
        return
    rows = Rows(source, form, cut, sources.mean)
    k, v = (rows, _LEFT_OUT) if isinstance(form, QuantizedKeys) else (_LEFT_OUT, rows)
    _write_chunks(device, staging.extent, k, v, Lengths(), sources.shares, measured=sources.mean is None)


@cached
def _chunks(extent: Extent) -> tuple[int, tuple[int, ...]]:
    """The number of programs, and the kernels' arguments from `batch` to `chunk_blocks`."""
    chunk_blocks = -(-key_blocks(extent.tokens) // MAX_CHUNKS.value)
    if extent.packed:
        slots = extent.tokens // (chunk_blocks * KEY_BLOCK) + extent.batch
    else:
        slots = most(-(-key_blocks(extent.tokens) // chunk_blocks), 1)  # a tracer cannot tell that it is not 0
    batch, heads, blocks = extent.blocks
    return batch * heads * slots, (extent.batch, heads, extent.tokens, blocks, slots, chunk_blocks)


def _write_chunks(
    device: Capabilities,
    extent: Extent,
    k: Rows,
    v: Rows,
    lengths: Lengths,
    shares: Tensor | None,
    measured: bool,
) -> None:
    programs, sizes = _chunks(extent)
    widest = stored_width(max([rows.cut.SIZE.value for rows in (k, v) if rows.form is not None]))
    statistics = extent.empty(programs, 3, widest) if measured else None
    arguments: tuple[Any, ...] = k, v, statistics, lengths, shares, *((0, 0) if shares is None else shares.stride()[:2])
    if measured:
        launch(measure_chunks, device, programs, *arguments, *sizes, widest, num_warps=8)
    # Beside the rotation, shared memory has room for a second stage only if that is one 16-bit tile.
    roomy = k.form is None or (k.cut.PARTS.value == 1 and k.source.rotary is None and k.source.x.base.itemsize == 2)
    launch(quantize_chunks, device, programs, *arguments, *sizes, widest, num_warps=8, num_stages=1 + roomy)
