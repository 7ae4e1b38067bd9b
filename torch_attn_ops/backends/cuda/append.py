"""Launches csrc/cache/append.cu."""

import functools
import struct

import torch
from torch import Tensor

from ...jit import driver
from ...meta.cache import CacheCall, CacheTensors, query_rotary
from ...meta.call import whole_count
from ...meta.device import Capabilities
from ...meta.rotary import Rotary, RotaryTensors
from . import arguments
from .arguments import ROWS, TOKENS, UNBOUNDED, pointer, rows_in
from .variants import DTYPES, Append, load

_THREADS = 256
_NEW = struct.Struct(f"={2 * ROWS}")
_TURNING = struct.Struct(f"=2Q2q2if4x{2 * ROWS}{TOKENS}Q3i4x")


def append(call: CacheCall, device: Capabilities, tensors: CacheTensors, head: bytes, turned: Tensor | None) -> None:
    """Store whichever of k and v is given, and turn q if there is a place for it. `head` starts AppendParams."""
    rotary, turning, table = query_rotary(call), bytes(_TURNING.size), None
    if call.rotary_dim and tensors.rotary_cos is not None and tensors.rotary_sin is not None:
        angles = tensors.rotary_cos, tensors.rotary_sin, tensors.rotary_seqlens, tensors.cu_seqlens_q
        turning = _turning(rotary, RotaryTensors(tensors.q, *angles), turned, call.queries_advance)
        table = tensors.rotary_cos.dtype
    variant = append_variant(rotary, table, call.new_dtype, call.cache_dtype)
    blocks, stream = _blocks(turned), arguments.current_stream(call.device)
    if tensors.k is not None or tensors.v is not None:
        blocks += whole_count(call.new_layout, call.batch, call.new_len)
        new = _NEW.pack(*rows_in(call.new_layout, tensors.k), *rows_in(call.new_layout, tensors.v))
        load(variant, "attn_append", device, _THREADS).launch(blocks, head + new + turning, stream, dependent=True)
    else:
        load(variant, "attn_rotary", device, _THREADS).launch(blocks, turning, stream, dependent=True)


def turn(rotary: Rotary, device: Capabilities, tensors: RotaryTensors, out: Tensor) -> None:
    kernel = load(
        append_variant(rotary, tensors.cos.dtype, rotary.dtype, rotary.dtype), "attn_rotary", device, _THREADS
    )
    with driver.context(rotary.device.index):
        stream = arguments.current_stream(rotary.device)
        kernel.launch(_blocks(out), _turning(rotary, tensors, out, advances=True), stream, dependent=True)


@functools.lru_cache(maxsize=1024)
def append_variant(rotary: Rotary, table: torch.dtype | None, new: torch.dtype, cache: torch.dtype) -> Append:
    interleaved = table is not None and rotary.interleaved
    return Append(DTYPES[rotary.dtype], DTYPES[new], DTYPES[cache], DTYPES[table] if table else "none", interleaved)


def _blocks(out: Tensor | None) -> int:
    return 0 if out is None else -(-out.numel() // (8 * _THREADS))


def _turning(rotary: Rotary, tensors: RotaryTensors, out: Tensor | None, advances: bool) -> bytes:
    x, cos, sin, offsets, bounds = tensors
    return _TURNING.pack(
        *(cos.data_ptr(), sin.data_ptr(), cos.stride(0) * cos.itemsize, sin.stride(0) * sin.itemsize),
        *(min(rotary.positions, UNBOUNDED), rotary.rotary_dim, -1 if rotary.inverse else 1),
        *(*rows_in(rotary.layout, x), *rows_in(rotary.layout, out), pointer(bounds), 0, rotary.batch, rotary.tokens),
        *(pointer(offsets), rotary.heads, rotary.dim, advances),
    )
