"""A call on a KV cache: stores the new tokens, and sends each sequence to the kernel that suits its queries."""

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
from .tiles import LONG_QUERIES, WIDEST_HEAD


def use_cache(
    call: CacheCall, device: Capabilities, tensors: CacheTensors, out: Tensor | None, lse: Tensor | None
) -> None:
    long_queries = LONG_QUERIES if _may_have_long_queries(call) else UNBOUNDED
    q, qv = tensors.q, tensors.qv
    if out is not None and q.dtype != out.dtype:  # FP8 queries widen exactly
        q, qv = _widened(q, out), None if qv is None else _widened(qv, out)
    turned = q.new_empty(q.shape) if out is not None and call.rotary_dim else None
    # The kernels find the keys through `cache`, so q stands in for them here.
    given = Tensors(q if turned is None else turned, q, q, **{name: getattr(tensors, name) for name in _SHARED})
    scores, cache = arguments.scores(call, given), arguments.cache(call, tensors, long_queries)
    with driver.context(call.device.index):
        append(call, device, tensors._replace(q=q), scores + cache, turned)
        if out is not None and long_queries != UNBOUNDED:
            forward(call, device, given, out, lse, cache)
        if out is not None and (long_queries == UNBOUNDED or call.layout == "packed"):
            decode(call, device, scores + cache, given.q, qv, out, lse)


_SHARED = ("cu_seqlens_q", "alibi_slopes", "sinks", "q_descale", "k_descale", "v_descale")


def _widened(x: Tensor, out: Tensor) -> Tensor:
    return out.new_empty(x.shape).copy_(x)


def _may_have_long_queries(call: CacheCall) -> bool:
    """Whether to launch the forward loop. The decoding kernel is right for any sequence, only slower for long ones."""
    if "qv" in call.options or max(call.head_dim, call.value_dim) > WIDEST_HEAD:
        return False
    # Sequences seldom have no query. But with num_splits=1 the others must not decide a sequence's kernel.
    others = call.batch - 1 if call.layout == "packed" and call.num_splits != 1 else 0
    return call.q_len - others >= LONG_QUERIES
