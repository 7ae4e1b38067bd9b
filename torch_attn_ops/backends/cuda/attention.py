"""Launches the forward kernel of csrc/sm90/ or of csrc/sm80/."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.tensor_map import tensor_map
from ...meta.call import Call, Tensors, in_order
from ...meta.device import Capabilities
from ...meta.quantized import KEY_BLOCK, stored_width
from . import arguments
from .arguments import NO_CACHE, NO_FORM, QUANTIZED, ROWS, Strides, pointer
from .forward_variants import MaskKind, Sm80Forward, Sm90Forward, TiledForward, forward_variant
from .layouts import tiled
from .masks import NO_MASK, summarize
from .quantize import quantize
from .schedule import Schedule, needs_counter, schedule
from .tiles import GROUP_ROWS
from .variants import arch_of, bytes_of, load

# CallParams starts with what every call has its own addresses for, then the rest of the Schedule, and the Cuts.
_START = struct.Struct(f"={2 * QUANTIZED}{ROWS}4Q7i4x2Q4i")
_OPERAND_ROWS = struct.Struct(f"={3 * ROWS}")
_OPERAND_MAPS_BYTES = 4 * 128
_CLEAR = struct.Struct("=Qq")
_WARP_ROWS = 16
_SEARCHING_WAVES = 8  # of the blocks that look through a packed call on a cache for its long sequences


class _Scratch(NamedTuple):
    """In words: the schedule's counter and the flags of the cuts, which start at zero, and then their slots."""

    has_counter: bool = False
    zeroed: int = 0
    size: int = 0


class _Operand(NamedTuple):
    """A (batch, heads, rows, columns) tensor but for its address, and the rows and columns of its tiles."""

    item_bytes: int
    shape: tuple[int, ...]
    strides: Strides
    tile: tuple[int, int]


class _Plan(NamedTuple):
    """All of a launch that does not depend on addresses."""

    kernel: driver.Kernel
    blocks: int
    pack_operands: Callable[[Sequence[int]], bytes]  # from the addresses of q, k, v and out
    schedule: Schedule
    cuts: tuple[int, ...] = (0, 0, 0, 0)
    scratch: _Scratch = _Scratch()
    clear: driver.Kernel | None = None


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
        # The attention kernel may start before the one before it has ended, so all else that it needs comes first.
        mask = NO_MASK if tensors.attn_mask is None else summarize(tensors.attn_mask, device, stream)
        strides = tensors.q.stride(), tensors.k.stride(), tensors.v.stride(), out.stride()
        plan = _plan(call, device, strides, mask.kind, remainder is not None)
        has_counter, zeroed, size = plan.scratch
        scratch = out.new_empty(size, dtype=torch.int32) if size else None
        words, quantizes = pointer(scratch), call.precision != "exact" and not call.staged
        queries = keys = values = NO_FORM
        if quantizes:
            _memory, keys, values = quantize(call, device, tensors, (words, zeroed))  # which must last until the launch
        elif zeroed and plan.clear is not None:
            plan.clear.launch(1, _CLEAR.pack(words, zeroed), stream)
        if tensors.staged is not None:
            queries, keys, values = map(arguments.quantized, tensors.staged)
        rows = arguments.rows_in(call.layout, out)
        operands = tensors.q.data_ptr(), keys[0] or tensors.k.data_ptr(), values[0] or tensors.v.data_ptr(), rows[0]
        params = plan.pack_operands(operands) + _START.pack(
            *keys,
            *values,
            *rows,
            *(pointer(lse), pointer(remainder), queries[1], words if has_counter else 0),
            *plan.schedule,
            *(words + 4, words + 4 * zeroed),
            *plan.cuts,
        )
        params += arguments.scores(call, tensors) + arguments.dropout(call, tensors) + mask.packed + cache
        plan.kernel.launch(plan.blocks, params, stream, dependent=quantizes or zeroed > 0)


@functools.lru_cache(maxsize=1024)
def _plan(
    call: Call, device: Capabilities, strides: tuple[Strides, ...], mask: MaskKind, with_remainder: bool
) -> _Plan:
    variant = forward_variant(call, arch_of(device), mask, with_remainder)
    operands = _operands(call, variant, *strides[:3])
    if isinstance(variant, Sm80Forward):
        return _sm80_plan(call, device, variant, operands)
    if variant.stages_output:
        shape = call.key_extent.blocks[0], call.heads, call.q_len, call.value_dim
        operands.append(_Operand(2, shape, in_order(call.layout, strides[3]), (_WARP_ROWS, variant.value_dim)))
    return _sm90_plan(call, device, variant, operands)


def _sm90_plan(call: Call, device: Capabilities, variant: Sm90Forward, operands: list[_Operand]) -> _Plan:
    kernel = load(variant, "attn_forward", device, 128 * (variant.groups + 1), variant.shared_bytes)
    order, cuts = schedule(call, device, variant)
    counts, warps = needs_counter(call, device, order), cuts.jobs * 4 * variant.groups
    zeroed = (warps // 32 + 1) * 32 if warps else int(counts)
    scratch = _Scratch(counts, zeroed, zeroed + warps * 32 * (8 + variant.value_dim // 2))  # a Parcel for each warp
    blocks, layouts = min(order.jobs, device.multiprocessors), [tiled(*operand) for operand in operands]

    def pack(addresses: Sequence[int]) -> bytes:
        return b"".join(map(tensor_map, layouts, addresses)).ljust(_OPERAND_MAPS_BYTES, b"\0")

    clear = load(variant, "attn_clear", device, 128)
    return _Plan(kernel, blocks, pack, order, (order.jobs - cuts.jobs, *cuts), scratch, clear)


def _sm80_plan(call: Call, device: Capabilities, variant: Sm80Forward, operands: list[_Operand]) -> _Plan:
    kernel = load(variant, "attn_forward", device, 128 * variant.groups // variant.bands, variant.shared_bytes)
    order, _ = schedule(call, device, variant)
    blocks = order.jobs
    if variant.packed and variant.cache_type != "none":
        blocks = min(blocks, _SEARCHING_WAVES * variant.blocks * device.multiprocessors)
    strides = [[stride * operand.item_bytes for stride in operand.strides] for operand in operands]
    q, k, v = strides if variant.cache_type == "none" else 3 * strides

    def pack(addresses: Sequence[int]) -> bytes:
        return _OPERAND_ROWS.pack(addresses[0], *q, addresses[1], *k, addresses[2], *v)

    return _Plan(kernel, blocks, pack, order)


def _operands(call: Call, variant: TiledForward, q: Strides, k: Strides, v: Strides) -> list[_Operand]:
    """From the strides of the call's own tensors. Keys and values that lie in a cache are left out."""
    batch, kv_heads, blocks = call.key_extent.blocks
    item_bytes = (call.dtype if variant.cache_type == "none" else call.out_dtype).itemsize

    def as_given(strides: Strides, heads: int, shape: tuple[int, int], tile: tuple[int, int]) -> _Operand:
        return _Operand(item_bytes, (batch, heads, *shape), in_order(call.layout, strides), tile)

    def form(name: str, strides: Strides, heads: int, shape: tuple[int, int], tile: tuple[int, int]) -> _Operand:
        size = shape[0] * shape[1]
        outer = strides[:2] if name in call.staged else (heads * size, size)
        return _Operand(1, (batch, heads, *shape), (*outer, shape[1]), tile)

    q_tile, k_tile = (GROUP_ROWS, variant.head_dim), (variant.keys, variant.head_dim)
    if variant.cache_type != "none":
        return [as_given(q, call.heads, (call.q_len, call.head_dim), q_tile)]
    value_rows = blocks * stored_width(call.value_dim)
    return [
        form("q", q, call.heads, (call.q_len, variant.head_dim), q_tile)
        if "q" in call.staged
        else as_given(q, call.heads, (call.q_len, call.head_dim), q_tile),
        form("k", k, kv_heads, (blocks * KEY_BLOCK, variant.head_dim), k_tile)
        if variant.quantized_keys
        else as_given(k, kv_heads, (call.k_len, call.head_dim), k_tile),
        form("v", v, kv_heads, (value_rows, KEY_BLOCK), (variant.value_dim, variant.keys))
        if bytes_of(variant.value_type) == 1
        else as_given(v, kv_heads, (call.k_len, call.value_dim), (variant.keys, variant.value_dim)),
    ]
