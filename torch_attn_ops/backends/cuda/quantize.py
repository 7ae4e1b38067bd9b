"""Launches the passes of csrc/attention/quantize.cu."""

import functools
import struct

import torch
from torch import Tensor

from ...jit import driver
from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.quantized import QuantizedKeys, QuantizedValues, empty_keys, empty_values, key_blocks
from . import arguments
from .variants import Quantize, load, quantize_variant

_THREADS = 256
_STATISTICS = 3
_PARAMS = struct.Struct(f"={2 * arguments.ROWS}{2 * arguments.QUANTIZED}Q4i")  # QuantizeParams


def quantize(call: Call, device: Capabilities, k: Tensor, v: Tensor) -> tuple[QuantizedKeys, QuantizedValues | None]:
    """K's quantized form, and V's if the call's precision uses it."""
    variant, find_statistics, round_blocks = _kernels(call, device)
    keys, values = (
        empty_keys(call.key_extent, call.head_dim),
        empty_values(call.key_extent, call.value_dim) if variant.quantize_values else None,
    )
    # The chunks follow from the length alone, so that a head's mean has the same bits in any batch.
    blocks = key_blocks(call.k_len)
    chunks = min(variant.most_chunks, -(-blocks // 2))
    heads = call.batch * call.kv_heads
    partials = torch.empty((heads, chunks, _STATISTICS, call.head_dim), dtype=torch.float32, device=call.device)
    params = _PARAMS.pack(
        *arguments.rows(call, k),
        *arguments.rows(call, v),
        *arguments.quantized(keys),
        *arguments.quantized(values),
        partials.data_ptr(),
        call.batch,
        call.kv_heads,
        call.k_len,
        chunks,
    )
    tensors = 2 if variant.quantize_values else 1
    stream = arguments.current_stream(call.device)
    with driver.context(call.device.index):
        find_statistics.launch(tensors * heads * chunks, params, stream)
        round_blocks.launch(tensors * heads * blocks, params, stream, dependent=True)
    return keys, values


@functools.lru_cache(maxsize=1024)
def _kernels(call: Call, device: Capabilities) -> tuple[Quantize, driver.Kernel, driver.Kernel]:
    variant = quantize_variant(call)
    return variant, load(variant, "attn_statistics", device, _THREADS), load(variant, "attn_quantize", device, _THREADS)
