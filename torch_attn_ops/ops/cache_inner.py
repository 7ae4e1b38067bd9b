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
from ..private.autograd import below_autograd
from ..private.compiler import keep_offsets_in_inductor
from ..private.sizes import trace_long_products
from .autograd import needs_graph, without_gradient
from .inner import opaque
from .library import implement, schema_of
from .views import footprint, offset_base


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


def describe_append(
    cache: Tensor, role: str, other_size: Sequence[int], q: Tensor, lengths: Tensor, *values: Any, traced: bool
) -> tuple[CacheCall, CacheTensors]:
    other = tuple(other_size), cache.dtype, cache.device
    caches = {"k": (cache, other), "v": (other, cache)}[role]
    call, tensors = describe_cache((q, *caches, lengths), by_name(values), traced)
    return call, tensors._replace(v_cache=None, v=None) if role == "k" else tensors._replace(k_cache=None, k=None)


def store(cache: Tensor, role: str, other: Tensor, q: Tensor, lengths: Tensor, arguments: CacheArguments) -> None:
    """Call `append`. PyTorch misplaces a written view whose base has an offset too, so the op gets that base."""
    base, view = offset_base(cache), None
    if base is not None and base.dtype == cache.dtype:
        cache, view = base, [cache.storage_offset() - base.storage_offset(), *cache.shape, *cache.stride()]
    append(cache, view, role, other.shape, q, lengths, *arguments)


def viewed(buffer: Tensor, view: Sequence[int] | None) -> Tensor:
    return buffer if view is None else buffer.as_strided(view[1:5], view[5:], buffer.storage_offset() + view[0])


def _append(buffer: Tensor, view: Sequence[int] | None, role: str, *args: Any) -> None:
    cache = viewed(buffer, view)
    call, tensors = describe_append(cache, role, *args, traced=False)
    if call.new_len:
        check_distinct(f"{role}_cache", footprint(cache))
        check_sequences(call, tensors)
        dispatch.use_cache(call, tensors, None, None)
        torch.autograd.graph.increment_version(buffer)


def _traced_append(buffer: Tensor, view: Sequence[int] | None, *args: Any) -> None:
    describe_append(buffer if view is None else buffer.new_empty(view[1:5]), *args, traced=True)
    if any(isinstance(x, torch.SymInt) for x in (buffer.storage_offset(), *buffer.stride(), *(view or ()))):
        keep_offsets_in_inductor()
        trace_long_products()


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
# Stores k or v, as `role` says. The cache is `buffer`, or its `view`: an offset from the buffer's start, four sizes and
# four strides. `other_size` is the shape of the other cache.
append = opaque(
    "_cache_append",
    "(Tensor(a!) buffer, SymInt[]? view, str role, SymInt[] other_size, Tensor q, Tensor cache_seqlens, "
    f"{_ARGUMENTS}) -> ()",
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
