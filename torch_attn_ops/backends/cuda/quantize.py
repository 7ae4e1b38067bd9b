"""Launches the passes of csrc/quantize/."""

import functools
import struct
from typing import NamedTuple

import torch

from ...jit import driver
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
)
from ...meta.staging import Form, Sources, Staging
from ..masks import key_shares
from . import arguments
from .arguments import QUANTIZED, ROWS, TOKENS, pointer, table
from .variants import Quantize, load, quantize_variant, staging_variant

_THREADS = 256
_STATISTICS = 3
_PARAMS = struct.Struct(f"={2 * ROWS}{2 * QUANTIZED}3Q{4 * 'Q2q'}{TOKENS}6if")  # QuantizeParams
_NO_TABLE = table(None)


class _Passes(NamedTuple):
    """All of the launches that does not depend on addresses."""

    statistics: driver.Kernel
    rounding: driver.Kernel
    heads: int  # in the grids: those of K and those of V
    chunk_slots: int
    block_slots: int
    partials: tuple[int, ...]

    def launch(self, params: bytes, stream: int, with_statistics: bool) -> None:
        if with_statistics:
            self.statistics.launch(self.heads * self.chunk_slots, params, stream)
        self.rounding.launch(self.heads * self.block_slots, params, stream, dependent=with_statistics)


def quantize(call: Call, device: Capabilities, tensors: Tensors) -> tuple[QuantizedKeys | None, QuantizedValues | None]:
    """The forms that the call's precision uses. The device's context must be current."""
    shares = key_shares(tensors.attn_mask, tensors.seqused_k, call.batch, call.kv_heads, call.k_len)
    extent, passes = _call_passes(call, device, shares is not None)
    from_floats = call.dtype != torch.float8_e4m3fn
    codes = torch.float8_e4m3fn if call.precision == "fp8" else torch.int8
    keys = empty_keys(extent, call.head_dim, codes) if from_floats else None
    values = empty_values(extent, call.value_dim) if call.fp8_values else None
    partials = extent.empty(*passes.partials) if from_floats else None
    params = _PARAMS.pack(
        *arguments.rows(tensors.k, call.strides(tensors.k)),
        *arguments.rows(tensors.v, call.strides(tensors.v)),
        *arguments.quantized(keys),
        *arguments.quantized(values),
        *(pointer(partials), 0, pointer(tensors.v_descale), *table(shares), *3 * _NO_TABLE),
        *(pointer(tensors.cu_seqlens_k), pointer(tensors.seqused_k), call.batch, call.k_len),
        *(call.kv_heads, call.head_dim, call.value_dim, 0, passes.chunk_slots, passes.block_slots, 0.0),
    )
    passes.launch(params, arguments.current_stream(call.device), with_statistics=from_floats)
    return keys, values


def stage(staging: Staging, device: Capabilities, sources: Sources, form: Form) -> None:
    passes = _passes(staging_variant(staging, sources.shares is not None), staging.extent, device)
    with_statistics = staging.role != "q" and sources.mean is None
    partials = staging.extent.empty(*passes.partials) if with_statistics else None
    weight = None if sources.norm_weight is None else sources.norm_weight[None]
    params = _PARAMS.pack(
        *2 * arguments.rows(sources.x, sources.x.stride()),
        *2 * ([*arguments.quantized(form), 0] if isinstance(form, QuantizedQueries) else arguments.quantized(form)),
        *(pointer(partials), pointer(sources.mean), 0, *table(sources.shares)),
        *(*table(weight), *table(sources.cos), *table(sources.sin)),
        *(0, 0, staging.batch, staging.tokens),
        *(staging.heads, staging.dim, staging.dim, staging.rotary_dim, passes.chunk_slots, passes.block_slots),
        staging.norm_eps or 0.0,
    )
    with driver.context(staging.device.index):
        passes.launch(params, arguments.current_stream(staging.device), with_statistics)


@functools.lru_cache(maxsize=1024)
def _call_passes(call: Call, device: Capabilities, shares: bool) -> tuple[Extent, _Passes]:
    return call.key_extent, _passes(quantize_variant(call, shares), call.key_extent, device)


@functools.lru_cache(maxsize=1024)
def _passes(variant: Quantize, extent: Extent, device: Capabilities) -> _Passes:
    batch, heads, blocks = extent.blocks
    chunks = blocks if extent.packed else min(variant.most_chunks, -(-blocks // 2))
    width = max(variant.key_width, variant.value_width)
    return _Passes(
        load(variant, "attn_statistics", device, _THREADS),
        load(variant, "attn_quantize", device, _THREADS, KEY_BLOCK * (2 * width + 16)),  # a Source's Block
        ((variant.key_width > 0) + (variant.value_width > 0)) * batch * heads,
        chunks,
        blocks,
        (batch, heads, chunks, _STATISTICS, width),
    )
