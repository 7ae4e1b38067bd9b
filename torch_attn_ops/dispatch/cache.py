"""Hands a call on a KV cache to its back end, with tensors that the back end can address."""

import dataclasses
import functools
from collections.abc import Callable

from torch import Tensor

from ..backends import torch as plain
from ..meta.cache import CacheCall, CacheTensors
from .choice import backend_named
from .operands import (
    aligned_view,
    as_indices,
    as_tables,
    empty_with_aligned_rows,
    has_aligned_rows,
    with_aligned_rows,
    writing,
)
from .run import choose_aloud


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
    given = _converted(call, tensors)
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
                with writing(cache):
                    cache.copy_(copy)


def _is_empty(call: CacheCall) -> bool:
    """Whether a kernel would be given a tensor with no memory to clamp its indices to."""
    lacks_positions = call.rotary_dim > 0 and call.rotary_positions == 0
    return lacks_positions or 0 in (call.batch, call.heads, call.k_len, call.rows, call.pages)


Conversion = Callable[[Tensor], Tensor]


@functools.lru_cache(maxsize=1024)
def _conversions(call: CacheCall) -> tuple[list[str], list[tuple[str, Conversion]]]:
    """Those of the call's tensors that need aligned rows, and each other that may need a conversion, with it."""
    by_name: dict[str, Conversion] = {
        **dict.fromkeys(("cache_seqlens", "page_table", "cache_batch_idx", "cache_leftpad"), as_indices),
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new", "rotary_seqlens"), as_indices),
        "alibi_slopes": lambda slopes: slopes.float().expand(call.batch, call.heads),
        "sinks": lambda sinks: sinks.float().contiguous(),
    }
    rows = ["q", *sorted({"k", "v", "qv"} & call.options), *["k_cache", "v_cache"] * (call.backend == "cuda")]
    return rows, [(name, how) for name, how in by_name.items() if name in call.options or name == "cache_seqlens"]


def _converted(call: CacheCall, tensors: CacheTensors) -> CacheTensors:
    (rows, conversions), changed = _conversions(call), {}
    for name in rows:
        if (x := getattr(tensors, name)) is not None and not has_aligned_rows(x):
            changed[name] = with_aligned_rows(x)
    for name, convert in conversions:
        if (x := getattr(tensors, name)) is not None and (converted := convert(x)) is not x:
            changed[name] = converted
    if tensors.rotary_cos is not None and tensors.rotary_sin is not None and call.rotary_dim:
        cos, sin = as_tables(tensors.rotary_cos, tensors.rotary_sin)
        if cos is not tensors.rotary_cos or sin is not tensors.rotary_sin:
            changed |= {"rotary_cos": cos, "rotary_sin": sin}
        if "cache_seqlens" in changed and "rotary_seqlens" not in call.options:
            changed["rotary_seqlens"] = changed["cache_seqlens"]
    return tensors._replace(**changed) if changed else tensors
