"""The inner ops' FLOPs, counted as PyTorch counts SDPA's: two for each multiply-add of the whole matrix products.

Whatever only hides scores takes nothing off. The formulas also get fake tensors with symbolic sizes, from the compiler,
and add no guard to them.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from itertools import pairwise
from types import ModuleType
from typing import Any

from torch import Tensor

from ..meta.arguments import Arguments, describe
from ..meta.cache_arguments import CacheArguments, describe_cache
from ..meta.call import Call, whole_count
from ..meta.device import is_capturing
from ..meta.forms import describe_staged
from ..private.compiler import PARTITIONERS, count_as_costly
from . import cache_inner, inner
from .late import when_imported
from .library import named_arguments, picked

Given = Mapping[str, Any]  # an op's arguments by name, without its trailing defaults


def _can_read(*tensors: Tensor | None) -> bool:
    return all(x is None or (type(x) is Tensor and not x.is_meta and not is_capturing(x.device)) for x in tensors)


def _lengths(bounds: Tensor | None, tokens: int, batch: int) -> list[int]:
    """Each sequence's, clamped as the kernels clamp them."""
    if bounds is None:
        return [tokens] * batch
    return [max(0, min(stop, tokens) - max(start, 0)) for start, stop in pairwise(bounds.tolist())]


def _scores(call: Call, given: Given) -> int:
    """How many there are. Packed sequences whose bounds cannot be read count as the worst case, which is one."""
    q_bounds, k_bounds = given.get("cu_seqlens_q"), given.get("cu_seqlens_k")
    if q_bounds is None or not _can_read(given["q"], q_bounds, k_bounds):
        return call.heads * whole_count(call.layout, call.batch, call.q_len) * call.k_len
    queries, keys = _lengths(q_bounds, call.q_len, call.batch), _lengths(k_bounds, call.k_len, call.batch)
    return call.heads * sum(map(operator.mul, queries, keys))


def _attention(given: Given, of_keys: int = 1, of_values: int = 1) -> int:
    """With so many products over K's channels and over V's."""
    described = describe if isinstance(given["q"], Tensor) else describe_staged
    call, _ = described(given["q"], given["k"], given["v"], picked(Arguments, given), traced=True)
    return 2 * _scores(call, given) * (of_keys * call.head_dim + of_values * call.value_dim)


def _backward(given: Given) -> int:
    """The scores again, dQ and dK; and dP and dV."""
    return _attention(given, of_keys=3, of_values=2)


def _cache(given: Given) -> int:
    """Lengths that cannot be read count as the capacity."""
    inputs = [given[name] for name in ("q", "k_cache", "v_cache", "cache_seqlens")]
    options = {name: given[name] for name in CacheArguments._fields if name in given}
    call, tensors = describe_cache(inputs, options, traced=True)
    pairs = whole_count(call.layout, call.batch, call.q_len) * call.k_len
    if _can_read(tensors.q, tensors.cache_seqlens, tensors.cu_seqlens_q, tensors.cu_seqlens_k_new):
        new = _lengths(tensors.cu_seqlens_k_new, call.new_len, call.batch)
        keys = [min(max(end, 0), call.k_len) for end in map(operator.add, tensors.cache_seqlens.tolist(), new)]
        pairs = sum(map(operator.mul, _lengths(tensors.cu_seqlens_q, call.q_len, call.batch), keys))
    return 2 * call.heads * pairs * (call.head_dim + call.value_dim * (1 + ("qv" in call.options)))


_FORMULAS: dict[Any, Callable[[Given], int]] = {
    **dict.fromkeys((inner.forward, inner.forward_out, inner.forward_with_remainder), _attention),
    **dict.fromkeys((inner.staged, inner.staged_out), _attention),
    **dict.fromkeys((inner.backward, inner.backward_with_remainder), _backward),
    cache_inner.attend: _cache,
}


def _count(op: Any, *args: Any, **named: Any) -> int:
    return _FORMULAS[op](named_arguments(op, args) | named)


def _register(counter: ModuleType) -> None:
    for op in _FORMULAS:
        if op.overloadpacket not in counter.flop_registry:
            counter.register_flop_formula(op.overloadpacket, get_raw=True)(functools.partial(_count, op))


when_imported("torch.utils.flop_counter", _register)  # which imports Triton
when_imported(PARTITIONERS, functools.partial(count_as_costly, _FORMULAS))
