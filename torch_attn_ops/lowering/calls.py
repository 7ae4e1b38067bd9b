"""The inner ops as they are lowered: the real ones' steps, on traced tensors and with the Triton back end."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import dispatch
from ..dispatch.precision import fastest_precision
from ..meta.arguments import describe
from ..meta.cache import CacheCall
from ..meta.cache_arguments import by_name, describe_cache
from ..meta.call import Call, Tensors
from ..meta.forms import describe_staged, empty_form
from ..meta.outputs import as_results, copy_of_seed, empty_outputs, empty_with_remainder
from ..meta.quantized import FORMS
from ..meta.rotary import Rotary
from ..meta.rotary_arguments import RotaryArguments, describe_rotary
from ..meta.staging import Staging
from ..meta.staging_arguments import StagingArguments, describe_staging
from ..meta.symbols import assuming, example, surely
from ..ops import cache_inner, inner
from ..private.sizes import assert_when_run, assume

Job = TypeVar("Job", bound=Call | Staging | Rotary)

_COMPILED_IN = ("head_dim", "value_dim", "dim", "rotary_dim")
_COUNTS = ("batch", "q_len", "k_len", "new_len", "tokens")
_MISFIT = "torch_attn_ops: the sizes of an attention call's arguments do not fit each other"


def _checked(describe: Callable[..., Any], *args: Any) -> Any:
    """No real op will check the sizes, so the program asserts whatever the checks could not settle."""
    with assuming() as assumed:
        description = describe(*args, traced=True)
    for condition in assumed:
        assert_when_run(condition, _MISFIT)
    return description


def _for_triton(call: Job) -> Job:
    if call.backend not in ("auto", "triton"):
        raise ValueError(f"the program has a call with backend={call.backend!r}; to be lowered it must allow 'triton'")
    paged = isinstance(call, CacheCall) and "page_table" in call.options
    changes: dict[str, Any] = {"backend": "triton"}
    for name in (*_COMPILED_IN, *["page_size"] * paged):
        if (size := getattr(call, name, None)) is not None:
            if not surely(size == example(size)):
                raise ValueError(f"the program has a call whose {name} is dynamic; to be lowered it must be static")
            changes[name] = example(size)
    for name in _COUNTS:
        if not example(size := getattr(call, name, 0)) and not surely(size == 0):  # it depends on data
            assume(size > 0, lambda: "torch_attn_ops: a lowered call cannot be empty")
    if isinstance(call, Call) and call.precision == "auto":
        sizes = {name: example(getattr(call, name)) for name in ("batch", "heads", "kv_heads", "q_len", "k_len")}
        typical = dataclasses.replace(call, window=tuple(map(example, call.window)), **sizes, **changes)  # type: ignore[arg-type]
        changes["precision"] = fastest_precision(typical, "triton", dispatch.probe(call.device))
    return dataclasses.replace(call, **changes)


def _attend(call: Call, tensors: Tensors, with_lse: bool) -> tuple[Tensor, Tensor]:
    out, lse = empty_outputs(call, tensors.q, with_lse)
    dispatch.forward(_for_triton(call), tensors, out, lse)
    return as_results(out, lse)


def _forward(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, *values: Any) -> tuple[Tensor, Tensor]:
    call, tensors = _checked(describe, q, k, v, values)
    return _attend(call, tensors, with_lse)


def _forward_with_remainder(q: Tensor, k: Tensor, v: Tensor, *values: Any) -> tuple[Tensor, ...]:
    call, tensors = _checked(describe, q, k, v, values)
    results = empty_with_remainder(call, q)
    dispatch.forward(_for_triton(call), tensors, *results)
    return *results, copy_of_seed(tensors)


def _forward_out(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *values: Any) -> None:
    out.copy_(_forward(q, k, v, False, *values)[0])


def _staged(q: list[Tensor], k: list[Tensor], v: list[Tensor], *values: Any) -> tuple[Tensor, Tensor]:
    call, tensors = _checked(describe_staged, q, k, v, values)
    return _attend(call, tensors, with_lse=True)


def _staged_out(q: list[Tensor], k: list[Tensor], v: list[Tensor], out: Tensor, *values: Any) -> Tensor:
    result, lse = _staged(q, k, v, *values)
    out.copy_(result)
    return lse


def _quantize(x: Tensor, role: str, *values: Any) -> list[Tensor]:
    arguments = StagingArguments(*values)
    staging = _for_triton(_checked(describe_staging, x, role, arguments))
    form = empty_form(staging)
    dispatch.stage(staging, x, arguments, FORMS[role]._make(form[:-1]))
    return form


def _cache_append(buffer: Tensor, view: Sequence[int] | None, *args: Any) -> None:
    call, tensors = _checked(cache_inner.describe_append, cache_inner.viewed(buffer, view), *args)
    dispatch.use_cache(_for_triton(call), tensors, None, None)


def _cache_attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, with_lse: bool, *values: Any
) -> tuple[Tensor, Tensor]:
    call, tensors = _checked(describe_cache, (q, k_cache, v_cache, lengths), by_name(values))
    out, lse = empty_outputs(call, q, with_lse)
    dispatch.use_cache(_for_triton(call), tensors._replace(k=None, v=None), out, lse)
    return as_results(out, lse)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, *values: Any) -> Tensor:
    call, tensors = _checked(describe_rotary, x, cos, sin, RotaryArguments(*values))
    out = x.new_empty(x.shape)
    dispatch.turn(_for_triton(call), tensors, out)
    return out


LOWERED: dict[object, Callable[..., Any]] = {
    inner.forward: _forward,
    inner.forward_with_remainder: _forward_with_remainder,
    inner.forward_out: _forward_out,
    inner.quantize: _quantize,
    inner.staged: _staged,
    inner.staged_out: _staged_out,
    cache_inner.append: _cache_append,
    cache_inner.attend: _cache_attend,
    torch.ops.attn._rotary.default: _rotary,
}
