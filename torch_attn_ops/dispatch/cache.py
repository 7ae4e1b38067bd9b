"""Hands a call on a KV cache, or of the rotary, to its back end, with tensors that the back end can address."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import torch as plain
from ..backends.limits import TABLE_DTYPES
from ..meta.cache import CacheCall, CacheTensors
from ..meta.rotary import Rotary, RotaryTensors
from .choice import backend_named
from .operands import aligned_view, empty_with_aligned_rows, has_aligned_rows, with_aligned_rows
from .run import choose_aloud

_INT32 = torch.iinfo(torch.int32)


def with_alignment(call: CacheCall, tensors: CacheTensors) -> CacheCall:
    """The call, with `aligned_caches` as these tensors have it."""
    for cache in tensors.k_cache, tensors.v_cache:
        if cache is not None and aligned_view(cache) is None:
            return _unaligned(call)
    return call


@functools.lru_cache(maxsize=1024)
def _unaligned(call: CacheCall) -> CacheCall:
    return dataclasses.replace(call, aligned_caches=False)


def use_cache(call: CacheCall, tensors: CacheTensors, out: Tensor | None, lse: Tensor | None) -> None:
    """Store whichever of k and v is given. Then write attention into the contiguous `out` and `lse`, if given."""
    choice = choose_aloud(with_alignment(call, tensors))
    call, device = choice.call, choice.device
    if call.backend == "torch" or _is_empty(call):
        plain.use_cache(call, device, tensors, out, lse)
        return
    if not call.q_len:
        out = lse = None
    if not call.new_len and "k" in call.options:
        tensors = tensors._replace(k=None, v=None)
    if out is None and tensors.k is None and tensors.v is None:
        return
    given = _converted(tensors, _conversions(call), call)
    target = out if out is None or has_aligned_rows(out) else empty_with_aligned_rows(out)
    backend_named(call.backend).use_cache(call, device, given, target, lse)
    if out is not None and target is not None and target is not out:
        out.copy_(target)
    if call.backend == "cuda" and not call.aligned_caches:
        for new, cache, copy in (
            (tensors.k, tensors.k_cache, given.k_cache),
            (tensors.v, tensors.v_cache, given.v_cache),
        ):
            if new is not None and cache is not None and copy is not None and copy.data_ptr() != cache.data_ptr():
                cache.copy_(copy)


def turn(rotary: Rotary, tensors: RotaryTensors, out: Tensor) -> None:
    """Write the turned x into the contiguous `out`."""
    choice = choose_aloud(rotary)
    rotary, device = choice.call, choice.device
    if tensors.offsets is not None and tensors.offsets.shape != (rotary.batch,):
        tensors = tensors._replace(offsets=tensors.offsets.expand(rotary.batch))
    if rotary.backend == "torch" or 0 in (out.numel(), rotary.batch, rotary.positions, rotary.rotary_dim):
        plain.turn(rotary, device, tensors, out)
        return
    cos, sin = _tables(tensors.cos, tensors.sin)
    offsets, bounds = (None if x is None else _indices(x) for x in (tensors.offsets, tensors.cu_seqlens))
    tensors = RotaryTensors(with_aligned_rows(tensors.x), cos, sin, offsets, bounds)
    target = out if has_aligned_rows(out) else empty_with_aligned_rows(out)
    backend_named(rotary.backend).turn(rotary, device, tensors, target)
    if target is not out:
        out.copy_(target)


def _is_empty(call: CacheCall) -> bool:
    """Whether a kernel would be given a tensor with no memory to clamp its indices to."""
    lacks_positions = call.rotary_dim > 0 and call.rotary_positions == 0
    return lacks_positions or 0 in (call.batch, call.heads, call.k_len, call.rows, call.pages)


Conversion = Callable[[Tensor], Tensor]


@functools.lru_cache(maxsize=1024)
def _conversions(call: CacheCall) -> list[tuple[int, Conversion]]:
    """For each of the call's tensors that may need one, its place in `CacheTensors` and its conversion."""
    by_name: dict[str, Conversion] = {
        **dict.fromkeys(("q", "k", "v", "qv"), with_aligned_rows),
        **dict.fromkeys(("cache_seqlens", "page_table", "cache_batch_idx", "cache_leftpad"), _indices),
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new", "rotary_seqlens"), _indices),
        "alibi_slopes": lambda slopes: slopes.float().expand(call.batch, call.heads),
        "sinks": lambda sinks: sinks.float().contiguous(),
    }
    names = [name for name in by_name if name in call.options or name in ("q", "cache_seqlens")]
    if call.backend == "cuda":
        by_name |= dict.fromkeys(("k_cache", "v_cache"), with_aligned_rows)
        names += ["k_cache", "v_cache"]
    return [(CacheTensors._fields.index(name), by_name[name]) for name in names]


def _converted(tensors: CacheTensors, conversions: list[tuple[int, Conversion]], call: CacheCall) -> CacheTensors:
    values: list[Any] = list(tensors)
    for at, convert in conversions:
        if values[at] is not None:
            values[at] = convert(values[at])
    if call.rotary_dim:
        values[_COS : _SIN + 1] = _tables(values[_COS], values[_SIN])
        if "rotary_seqlens" not in call.options:
            values[_POSITIONS] = values[_LENGTHS]
    return CacheTensors._make(values)


_LENGTHS, _COS, _SIN, _POSITIONS = map(
    CacheTensors._fields.index, ("cache_seqlens", "rotary_cos", "rotary_sin", "rotary_seqlens")
)


def _indices(indices: Tensor) -> Tensor:
    if indices.dtype != torch.int32:
        # Clamped first, or a value that is out of range could wrap around to one that is not.
        indices = indices.clamp(_INT32.min, _INT32.max).int()
    return _with_dense_rows(indices)


def _tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if cos.dtype != sin.dtype or cos.dtype not in TABLE_DTYPES:
        cos, sin = cos.float(), sin.float()
    return _with_dense_rows(cos), _with_dense_rows(sin)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    *outer, last = tensor.stride()
    if last == 1:
        return tensor
    if tensor.shape[-1] == 1:
        return tensor.as_strided(tensor.shape, (*outer, 1))
    return tensor.clone(memory_format=torch.contiguous_format)
