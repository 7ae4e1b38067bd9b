"""A call on a KV cache: stores the new tokens, and sends each sequence to the kernel that suits its queries."""

import functools

from torch import Tensor

from ...jit import driver
from ...meta.cache import CacheCall, CacheTensors
from ...meta.call import Tensors
from ...meta.device import Capabilities
from . import arguments
from .append import append
from .arguments import UNBOUNDED
from .attention import forward
from .decode import decode
from .tiles import WIDEST_HEAD

_SHARED = {"cu_seqlens_q", "alibi_slopes", "sinks", "q_descale", "k_descale", "v_descale"}
# From so many queries on the forward loop is the faster kernel: if its tiles fill the card, and if they do not.
_LONG_IN_A_CROWD, _LONG_ALONE = 33, 97


def use_cache(
    call: CacheCall, device: Capabilities, tensors: CacheTensors, out: Tensor | None, lse: Tensor | None
) -> None:
    long_queries = _long_queries(call, device)
    q, qv = tensors.q, tensors.qv
    if out is not None and q.dtype != out.dtype:  # FP8 queries widen exactly
        q, qv = _widened(q, out), None if qv is None else _widened(qv, out)
    turned = q.new_empty(*q.shape) if out is not None and call.rotary_dim else None
    # The kernels find the keys through `cache`, so q stands in for them here.
    shared = {name: getattr(tensors, name) for name in _SHARED & call.options}
    given = Tensors(q if turned is None else turned, q, q, **shared)
    scores, cache = arguments.scores(call, given), arguments.cache(call, tensors, long_queries)
    with driver.context(call.device.index):
        appends = tensors.k is not None or tensors.v is not None or turned is not None
        if appends:
            append(call, device, tensors if q is tensors.q else tensors._replace(q=q), scores + cache, turned)
        if out is not None and long_queries != UNBOUNDED:
            forward(call, device, given, out, lse, cache=cache)
        if out is not None and (long_queries == UNBOUNDED or call.layout == "packed"):
            decode(call, device, scores + cache, (given.q, qv), out, lse, appends and long_queries == UNBOUNDED)


def _widened(x: Tensor, out: Tensor) -> Tensor:
    return out.new_empty(x.shape).copy_(x)


@functools.lru_cache(maxsize=1024)
def _long_queries(call: CacheCall, device: Capabilities) -> int:
    """The fewest queries that send a sequence to the forward loop; UNBOUNDED if that is not to be launched.

    The decoding kernel is right for any sequence, only slower for long ones.
    """
    if "qv" in call.options or max(call.head_dim, call.value_dim) > WIDEST_HEAD:
        return UNBOUNDED
    if call.num_splits == 1:  # the rest of the batch must not decide a sequence's kernel
        return _LONG_IN_A_CROWD if call.q_len >= _LONG_IN_A_CROWD else UNBOUNDED
    sharers = call.batch if call.layout == "packed" else 1
    if call.q_len // sharers >= _LONG_IN_A_CROWD and call.batch * call.heads >= device.multiprocessors:
        return _LONG_IN_A_CROWD
    return _LONG_ALONE if call.q_len - (sharers - 1) >= _LONG_ALONE else UNBOUNDED  # few sequences have no query
