"""The public ops on a KV cache. They are for inference."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..dispatch import with_alignment
from ..meta.cache import CacheCall, CacheTensors
from ..meta.cache_arguments import CacheArguments, describe_cache
from ..meta.checks import check_given, check_strided
from ..meta.lengths import check_sequences
from ..meta.overlap import check_caches
from ..meta.symbols import surely
from ..private.dispatcher import is_plain
from ..private.tensors import hides_its_base
from . import cache_inner
from .autocast import autocast_to_cache
from .autograd import needs_graph, wants_derivatives
from .options import CacheOptions
from .public import Function, publish
from .views import traced_footprint


def _checked(inputs: Sequence[Tensor], options: Mapping[str, Any]) -> tuple[CacheCall, CacheTensors]:
    """Describes a call, and makes the checks that need both caches, which no one step of it has."""
    call, tensors = describe_cache(inputs, options, traced=True)
    has_history = needs_graph([*inputs, *options.values()])
    if not surely(call.new_len == 0):
        check_caches(traced_footprint(inputs[1]), traced_footprint(inputs[2]))
        for name, cache in ("k_cache", inputs[1]), ("v_cache", inputs[2]):
            if has_history and cache.requires_grad:
                raise ValueError(
                    f"{name} requires grad, but a store has no gradient; detach it, or use torch.no_grad()"
                )
            if hides_its_base(cache):
                raise ValueError(
                    f"{name} is a view that the compiled function detaches or gives another dtype, so PyTorch would "
                    "store in a copy of it; make that view outside the function"
                )
    return call, tensors


def _in_steps(inputs: Sequence[Tensor], options: Mapping[str, Any], with_lse: bool) -> tuple[Tensor, Tensor]:
    q, k_cache, v_cache, lengths = inputs
    call, _ = _checked(inputs, options)
    arguments = CacheArguments(**options)
    if not surely(call.new_len == 0):
        cache_inner.store(k_cache, "k", v_cache, q, lengths, arguments)
        cache_inner.store(v_cache, "v", k_cache, q, lengths, arguments)
    out, lse = cache_inner.attend(*inputs, with_lse, *arguments)
    return out, lse


def _rehearse(inputs: dict[str, Any], options: dict[str, Any]) -> CacheCall:
    call, tensors = _checked(list(inputs.values()), options)
    check_sequences(call, tensors)
    return with_alignment(call, tensors)


def _operator(function: Function) -> Function:
    with_lse = function.__name__.endswith("_with_lse")

    def composite(keys: Any, q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, **options: Any) -> Any:
        if q is None or k_cache is None or v_cache is None or lengths is None:
            check_given(q=q, k_cache=k_cache, v_cache=v_cache, cache_seqlens=lengths)
        inputs = q, k_cache, v_cache, lengths
        if not (plain := is_plain(keys)):
            check_strided({"q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": lengths, **options})
        direct = plain and not wants_derivatives(*inputs, **options)
        results = (cache_inner.run_whole if direct else _in_steps)(inputs, options, with_lse)
        return results if with_lse else results[0]

    publish(function, "(Tensor out, Tensor lse)" if with_lse else "Tensor", composite, _rehearse, autocast_to_cache)
    return function


@_operator
def kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, **options: Unpack[CacheOptions]
) -> Tensor:
    """Store new keys and values in a cache, in place, and attend to it exactly, aligned bottom-right.

    Lengths and page ids are int32 or int64 tensors on q's device, so a captured call is right for any of them. One that
    is in use and out of range makes its sequence's output NaN, and stores nothing of it; on the CPU it raises.

    Args:
        q: (B, H, Sq, D), in the caches' dtype. With FP8 caches it is fp16, bf16 or float8_e4m3fn.
        k_cache: (B, Hkv, capacity, D), or with `page_table` (pages, Hkv, page size, D).
        v_cache: the same, with last size Dv.
        cache_seqlens: (B,); how many slots each sequence has filled, left padding included. It is not advanced.
        k: (B, Hkv, new, D), stored from `cache_seqlens` onward before q attends.
        v: (B, Hkv, new, Dv); it comes with k.
        page_table: (B, pages a sequence); the ids of each sequence's pages. Those that are not in use may be anything.
        cache_batch_idx: (B,); each sequence's row of the caches, or of the page table.
        cache_leftpad: (B,); the first position that each sequence attends to.
        cu_seqlens_q: (B + 1,) bounds of packed queries; q and qv are then (total, H, dim).
        cu_seqlens_k_new: the same for k and v.
        rotary_cos: (positions, r / 2); with `rotary_sin`, turns the first r channels of q and k.
        rotary_sin: shaped like `rotary_cos`.
        rotary_seqlens: (B,); the position of the first new key and the first query. `cache_seqlens` by default. Later
            queries advance from it only in a causal or windowed call.
        rotary_interleaved: whether pair i is channels 2i and 2i + 1, and not i and i + r / 2.
        qv: shaped like the output; adds qv·v to q·k, and makes the default scale (D + Dv) ** -0.5.
        q_descale: fp32 (B, Hkv), with FP8 caches only: what q and qv are to be multiplied by.
        k_descale: the same for the cached keys. 16-bit new keys are divided by it, and saturate, as they are stored.
        v_descale: the same for values.
        is_causal: as in `flash`, and so are scale, tensor_layout, window_size, softcap, alibi_slopes and sinks.
        num_splits: into about how many pieces to split a sequence's keys; 0 chooses. With 1, a sequence's result has
            the same bits whatever else is in the batch.
        backend: "auto", "cuda", "triton" or "torch". A named one raises if it cannot serve the call.

    Returns:
        A contiguous tensor with q's layout and dtype (bf16 for an FP8 q), and last size Dv. It has no gradient.
    """
    out: Tensor = torch.ops.attn.kvcache(q, k_cache, v_cache, cache_seqlens, **options)
    return out


@_operator
def kvcache_with_lse(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, **options: Unpack[CacheOptions]
) -> tuple[Tensor, Tensor]:
    """`kvcache`, and lse as `flash_with_lse` gives it."""
    out, lse = torch.ops.attn.kvcache_with_lse(q, k_cache, v_cache, cache_seqlens, **options)
    return out, lse
