"""The opaque ops on a KV cache. As in `inner`, their schemas can only gain defaulted arguments at the end.

A traced call is an append for each cache and then a functional attend. One op that wrote both caches would make
Inductor clone one of them, and wrongly so, if they are views of one buffer. Every step takes the whole call's
arguments and makes all of its checks, so a call that fails does so before the first write.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import dispatch
from ..meta.cache import CacheCall, CacheTensors
from ..meta.cache_arguments import CacheArguments, by_name, describe_cache
from ..meta.lengths import check_sequences
from ..meta.outputs import as_results, empty_outputs
from ..meta.overlap import check_caches, check_distinct
from .autograd import needs_graph, without_gradient
from .inner import opaque
from .library import implement, schema_of
from .private import below_autograd, footprint, keep_offsets_in_inductor


def run_whole(inputs: Sequence[Tensor], options: Mapping[str, Any], with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Both appends and the attend, as one call of the back end."""
    call, tensors = describe_cache(inputs, options)
    if not call.new_len:
        return _run(call, tensors, with_lse)
    check_caches(footprint(inputs[1]), footprint(inputs[2]))
    results = _run(call, tensors, with_lse)
    torch.autograd.graph.increment_version(inputs[1:3])  # kernels write behind autograd's back
    return results


def _run(call: CacheCall, tensors: CacheTensors, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    check_sequences(call, tensors)
    out, lse = empty_outputs(call, tensors.q, with_lse)
    dispatch.use_cache(call, tensors, out, lse)
    return out, lse


def _describe_append(
    cache: Tensor, role: str, other_size: Sequence[int], q: Tensor, lengths: Tensor, *values: Any, traced: bool
) -> tuple[CacheCall, CacheTensors]:
    other = tuple(other_size), cache.dtype, cache.device
    caches = {"k": (cache, other), "v": (other, cache)}[role]
    call, tensors = describe_cache((q, *caches, lengths), by_name(values), traced)
    return call, tensors._replace(v_cache=None, v=None) if role == "k" else tensors._replace(k_cache=None, k=None)


def _append(cache: Tensor, role: str, *args: Any) -> None:
    call, tensors = _describe_append(cache, role, *args, traced=False)
    if call.new_len:
        check_distinct(f"{role}_cache", footprint(cache))
        check_sequences(call, tensors)
        dispatch.use_cache(call, tensors, None, None)
        torch.autograd.graph.increment_version(cache)


def _traced_append(cache: Tensor, *args: Any) -> None:
    _describe_append(cache, *args, traced=True)
    if isinstance(cache.storage_offset(), torch.SymInt):
        keep_offsets_in_inductor()


def _attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, with_lse: bool, *values: Any
) -> tuple[Tensor, Tensor]:
    call, tensors = describe_cache((q, k_cache, v_cache, lengths), by_name(values))
    return as_results(*_run(call, tensors._replace(k=None, v=None), with_lse))


def _traced_attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, with_lse: bool, *values: Any
) -> tuple[Tensor, Tensor]:
    call, _ = describe_cache((q, k_cache, v_cache, lengths), by_name(values), traced=True)
    return as_results(*empty_outputs(call, q, with_lse))


def _append_without_history(*args: Any) -> None:
    with below_autograd():
        append(*args)


def _attend_without_gradient(*args: Any) -> Any:
    if needs_graph(args):
        return without_gradient(attend, args, "kvcache is for inference, and has no gradient; flash has one")
    with below_autograd():
        return attend(*args)


_ARGUMENTS = schema_of(CacheArguments._fields)
# Stores k or v, as `role` says. `other_size` is the shape of the other cache.
append = opaque(
    "_cache_append",
    f"(Tensor(a!) cache, str role, SymInt[] other_size, Tensor q, Tensor cache_seqlens, {_ARGUMENTS}) -> ()",
    _append,
    _traced_append,
)
# k and v are in the caches by now, and only count towards the lengths.
attend = opaque(
    "_cache_attend",
    f"(Tensor q, Tensor k_cache, Tensor v_cache, Tensor cache_seqlens, bool with_lse, {_ARGUMENTS})"
    " -> (Tensor out, Tensor lse)",
    _attend,
    _traced_attend,
)
implement("_cache_append", "Autograd", _append_without_history)
implement("_cache_attend", "Autograd", _attend_without_gradient)
