"""Launches csrc/sm90/forward.cu."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.tensor_map import TileLayout, tensor_map
from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.quantized import KEY_BLOCK, key_blocks
from . import arguments
from .quantize import quantize
from .schedule import needs_counter, schedule
from .variants import GROUP_ROWS, forward_variant, load

_Strides = tuple[int, int, int]

# ForwardParams: three tensor maps, the quantized forms, out, lse, and the schedule's counter; then the rest of the
# schedule and the problem, which depend on shapes alone.
_PARAMS = struct.Struct(f"=128s128s128s{2 * arguments.QUANTIZED}{arguments.ROWS}QQ")
_SHAPES = struct.Struct("=6i5if")


class _Plan(NamedTuple):
    """All of a launch that does not depend on addresses."""

    kernel: driver.Kernel
    blocks: int
    needs_counter: bool
    layouts: tuple[TileLayout, TileLayout, TileLayout]
    shapes: bytes


def forward(call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None) -> None:
    q, k, v = tensors[:3]
    plan = _plan(call, device, call.strides(q), call.strides(k), call.strides(v))
    counter = torch.empty(1, dtype=torch.int32, device=call.device) if plan.needs_counter else None
    stream = arguments.current_stream(call.device)
    with driver.context(call.device.index):
        if counter is not None:
            driver.zero_word(counter.data_ptr(), stream)
        keys, values = (None, None) if call.precision == "exact" else quantize(call, device, k, v)
        params = _PARAMS.pack(
            tensor_map(plan.layouts[0], q.data_ptr()),
            tensor_map(plan.layouts[1], (k if keys is None else keys.data).data_ptr()),
            tensor_map(plan.layouts[2], (v if values is None else values.data).data_ptr()),
            *arguments.quantized(keys),
            *arguments.quantized(values),
            *arguments.rows(call, out),
            0 if lse is None else lse.data_ptr(),
            0 if counter is None else counter.data_ptr(),
        )
        plan.kernel.launch(plan.blocks, params + plan.shapes, stream, dependent=keys is not None)


@functools.lru_cache(maxsize=1024)
def _plan(call: Call, device: Capabilities, q_strides: _Strides, k_strides: _Strides, v_strides: _Strides) -> _Plan:
    variant = forward_variant(call)
    kernel = load(variant, "attn_forward", device, 128 * (variant.groups + 1), variant.shared_bytes)
    dim, blocks = call.head_dim, key_blocks(call.k_len)

    def as_given(heads: int, length: int, strides: _Strides, tile_rows: int) -> TileLayout:
        return TileLayout(2, (dim, length, heads, call.batch), strides[::-1], (64, tile_rows, 1, 1))

    def quantized(tile_rows: int, row_bytes: int) -> TileLayout:
        head_bytes = blocks * tile_rows * row_bytes
        sizes = row_bytes, blocks * tile_rows, call.kv_heads, call.batch
        return TileLayout(1, sizes, (row_bytes, head_bytes, call.kv_heads * head_bytes), (row_bytes, tile_rows, 1, 1))

    int8, fp8 = variant.score_type == "int8", variant.value_type == "e4m3"
    layouts = (
        as_given(call.heads, call.q_len, q_strides, GROUP_ROWS),
        quantized(KEY_BLOCK, dim) if int8 else as_given(call.kv_heads, call.k_len, k_strides, KEY_BLOCK),
        quantized(dim, KEY_BLOCK) if fp8 else as_given(call.kv_heads, call.k_len, v_strides, KEY_BLOCK),
    )
    order = schedule(call, device, variant)
    reach = call.diagonal if call.is_causal else call.k_len
    shapes = _SHAPES.pack(*order, call.heads, call.kv_heads, call.q_len, call.k_len, reach, call.softmax_scale)
    return _Plan(kernel, min(order.jobs, device.multiprocessors), needs_counter(call, device, order), layouts, shapes)
