"""Launches csrc/sm90/forward.cu."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.tensor_map import TileLayout, tensor_map
from ...meta.call import Call, Tensors, in_order
from ...meta.device import Capabilities
from ...meta.quantized import KEY_BLOCK, stored_width
from . import arguments
from .arguments import NO_CACHE, QUANTIZED, ROWS, Strides, pointer
from .layouts import tiled
from .masks import NO_MASK, summarize
from .quantize import quantize
from .schedule import needs_counter, schedule
from .tiles import GROUP_ROWS
from .variants import Forward, MaskKind, bytes_of, forward_variant, load

# ForwardParams starts with what every call has its own addresses for, and the rest of the schedule.
_ADDRESSES = struct.Struct(f"=128s128s128s{2 * QUANTIZED}{ROWS}4Q")
_SCHEDULE = struct.Struct("=7i4x")


class _Plan(NamedTuple):
    """All of a launch that does not depend on addresses."""

    kernel: driver.Kernel
    blocks: int
    needs_counter: bool
    layouts: tuple[TileLayout, ...]  # of q, k and v; only of q with a cache
    schedule: bytes


def forward(
    call: Call,
    device: Capabilities,
    tensors: Tensors,
    out: Tensor,
    lse: Tensor | None,
    remainder: Tensor | None = None,
    cache: bytes = NO_CACHE,
) -> None:
    stream = arguments.current_stream(call.device)
    with driver.context(call.device.index):
        # The attention kernel may start before the quantization has ended, so all else that it needs comes first.
        mask = NO_MASK if tensors.attn_mask is None else summarize(tensors.attn_mask, device, stream)
        strides = tensors.q.stride(), tensors.k.stride(), tensors.v.stride()
        plan = _plan(call, device, *strides, mask.kind, remainder is not None)
        counter = torch.empty(1, dtype=torch.int32, device=call.device) if plan.needs_counter else None
        if counter is not None:
            driver.zero_word(counter.data_ptr(), stream)
        quantizes = call.precision != "exact" and not call.staged
        queries, keys, values = (None, *quantize(call, device, tensors)) if quantizes else tensors.staged or 3 * (None,)
        operands = tensors.q, tensors.k if keys is None else keys.data, tensors.v if values is None else values.data
        maps = [tensor_map(layout, x.data_ptr()) for layout, x in zip(plan.layouts, operands, strict=False)]
        params = _ADDRESSES.pack(
            *(*maps, b"", b"")[:3],
            *arguments.quantized(keys),
            *arguments.quantized(values),
            *arguments.rows(out, call.strides(out)),
            *(pointer(lse), pointer(remainder)),
            0 if queries is None else queries.scale.data_ptr(),
            pointer(counter),
        )
        params += (
            plan.schedule + arguments.scores(call, tensors) + arguments.dropout(call, tensors) + mask.packed + cache
        )
        plan.kernel.launch(plan.blocks, params, stream, dependent=quantizes)


@functools.lru_cache(maxsize=1024)
def _plan(
    call: Call, device: Capabilities, q: Strides, k: Strides, v: Strides, mask: MaskKind, with_remainder: bool
) -> _Plan:
    variant = forward_variant(call, mask, with_remainder)
    kernel = load(variant, "attn_forward", device, 128 * (variant.groups + 1), variant.shared_bytes)
    order = schedule(call, device, variant)
    layouts, blocks = _layouts(call, variant, q, k, v), min(order.jobs, device.multiprocessors)
    return _Plan(kernel, blocks, needs_counter(call, device, order), layouts, _SCHEDULE.pack(*order))


def _layouts(call: Call, variant: Forward, q: Strides, k: Strides, v: Strides) -> tuple[TileLayout, ...]:
    """Of the operands, from the strides of the call's own tensors. Each box is one panel of a Tile."""
    batch, kv_heads, blocks = call.key_extent.blocks
    item_bytes = (call.dtype if variant.cache_type == "none" else call.out_dtype).itemsize

    def as_given(strides: Strides, heads: int, shape: tuple[int, int], tile: tuple[int, int]) -> TileLayout:
        return tiled(item_bytes, (batch, heads, *shape), in_order(call.layout, strides), tile)

    def form(name: str, strides: Strides, heads: int, shape: tuple[int, int], tile: tuple[int, int]) -> TileLayout:
        size = shape[0] * shape[1]
        outer = strides[:2] if name in call.staged else (heads * size, size)
        return tiled(1, (batch, heads, *shape), (*outer, shape[1]), tile)

    q_tile, k_tile = (GROUP_ROWS, variant.head_dim), (variant.keys, variant.head_dim)
    if variant.cache_type != "none":
        return (as_given(q, call.heads, (call.q_len, call.head_dim), q_tile),)
    value_rows = blocks * stored_width(call.value_dim)
    return (
        form("q", q, call.heads, (call.q_len, variant.head_dim), q_tile)
        if "q" in call.staged
        else as_given(q, call.heads, (call.q_len, call.head_dim), q_tile),
        form("k", k, kv_heads, (blocks * KEY_BLOCK, variant.head_dim), k_tile)
        if variant.quantized_keys
        else as_given(k, kv_heads, (call.k_len, call.head_dim), k_tile),
        form("v", v, kv_heads, (value_rows, KEY_BLOCK), (variant.value_dim, variant.keys))
        if bytes_of(variant.value_type) == 1
        else as_given(v, kv_heads, (call.k_len, call.value_dim), (variant.keys, variant.value_dim)),
    )
