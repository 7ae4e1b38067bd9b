"""The opaque ops. Decomposed programs store their schemas, so those can only gain defaulted arguments at the end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import dispatch
from ..meta import fake
from ..meta.arguments import Arguments, describe, spec_of
from ..meta.backward import Results, check_results
from ..meta.call import Call, Tensors
from ..meta.checks import check_out
from ..meta.forms import describe_staged, empty_form
from ..meta.lengths import check_lengths, check_used
from ..meta.outputs import (
    Gradients,
    as_results,
    copy_of_seed,
    empty_gradients,
    empty_lse,
    empty_outputs,
    empty_with_remainder,
    out_shape,
)
from ..meta.overlap import Footprint, check_overlap, named_tensors
from ..meta.quantized import FORMS, key_blocks
from ..meta.staging_arguments import StagingArguments, describe_staging
from ..private.compiler import keep_offsets_in_inductor
from ..private.sizes import export_as_general
from .batching import attention_fold, register_vmap
from .library import LIBRARY, define, implement, schema_of
from .views import footprint, traced_footprint


def opaque(name: str, schema: str, real: Callable[..., Any], traced: Callable[..., Any]) -> Any:
    op = define(name, schema)
    implement(name, "CompositeExplicitAutograd", real)
    torch.library.register_fake(op, traced, lib=LIBRARY)
    return op


def define_attention(
    name: str, own: str, returns: str, real: Callable[..., Any], traced: Callable[..., Any], inputs: str = "Tensor"
) -> Any:
    leading = ", ".join(filter(None, [f"{inputs} q, {inputs} k, {inputs} v", own]))
    return opaque(name, f"({leading}, {schema_of(Arguments._fields)}) -> ({returns})", real, traced)


def attend(call: Call, tensors: Tensors, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    if call.options:
        check_lengths(call, tensors)
    out, lse = empty_outputs(call, tensors.q, with_lse)
    dispatch.forward(call, tensors, out, lse)
    return out, lse


def check_destination(call: Call, tensors: Tensors, out: Tensor, locate: Callable[[Tensor], Footprint]) -> bool:
    """Raise unless `out` can take the result. Say whether writing one row of it could spoil another of q."""
    check_out(spec_of(out), out_shape(call), call.out_dtype, call.device)
    inputs: dict[str, Any] = {name: x for name, x in zip(Tensors._fields, tensors, strict=True) if x is not None}
    if tensors.staged is not None:
        forms = {name: form for name, form in zip("qkv", inputs.pop("staged"), strict=True) if form is not None}
        inputs = dict(named_tensors(inputs | forms))
    return check_overlap(locate(out), {name: locate(x) for name, x in inputs.items()})


def _attend_into(call: Call, tensors: Tensors, out: Tensor, lse: Tensor | None) -> None:
    if call.options:
        check_lengths(call, tensors)
    target = out.new_empty(out.shape) if check_destination(call, tensors, out, footprint) else out
    dispatch.forward(call, tensors, target, lse)
    if target is not out:
        out.copy_(target)
    torch.autograd.graph.increment_version(out)  # kernels write behind autograd's back


def _trace_into(call: Call, tensors: Tensors, out: Tensor) -> None:
    # The compiler may hand the real op a copy of out, so overlaps have to be found while tracing too.
    check_destination(call, tensors, out, traced_footprint)
    if isinstance(out.storage_offset(), torch.SymInt):
        keep_offsets_in_inductor()


def _forward(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, *values: Any) -> tuple[Tensor, Tensor]:
    return as_results(*attend(*describe(q, k, v, values), with_lse))


def _forward_with_remainder(q: Tensor, k: Tensor, v: Tensor, *values: Any) -> tuple[Tensor, ...]:
    call, tensors = describe(q, k, v, values)
    if call.options:
        check_lengths(call, tensors)
    results = empty_with_remainder(call, q)
    dispatch.forward(call, tensors, *results)
    return *results, copy_of_seed(tensors)


def run_forward_out(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *values: Any) -> None:
    _attend_into(*describe(q, k, v, values), out, None)


def _traced_forward_out(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *values: Any) -> None:
    _trace_into(*describe(q, k, v, values, traced=True), out)


def run_quantize(x: Tensor, role: str, *values: Any) -> list[Tensor]:
    arguments = StagingArguments(*values)
    staging = describe_staging(x, role, arguments)
    check_used(staging, arguments.seqused_k)
    form = empty_form(staging)
    dispatch.stage(staging, x, arguments, FORMS[role]._make(form[:-1]))
    return form


def _traced_quantize(x: Tensor, role: str, *values: Any) -> list[Tensor]:
    form = fake.quantize(x, role, *values)
    export_as_general(key_blocks(form[-1].shape[2]))
    return form


def run_staged(q: list[Tensor], k: list[Tensor], v: list[Tensor], *values: Any) -> tuple[Tensor, Tensor]:
    return as_results(*attend(*describe_staged(q, k, v, values), with_lse=True))


def run_staged_out(q: list[Tensor], k: list[Tensor], v: list[Tensor], out: Tensor, *values: Any) -> Tensor:
    call, tensors = describe_staged(q, k, v, values)
    lse = empty_lse(call, tensors.q)
    _attend_into(call, tensors, out, lse)
    return lse


def _traced_staged_out(q: list[Tensor], k: list[Tensor], v: list[Tensor], out: Tensor, *values: Any) -> Tensor:
    call, tensors = describe_staged(q, k, v, values, traced=True)
    _trace_into(call, tensors, out)
    return empty_lse(call, tensors.q)


def run_backward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return run_backward_with_remainder(q, k, v, out, lse, None, *rest)


def run_backward_with_remainder(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    remainder: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    *values: Any,
) -> tuple[Tensor, ...]:
    if torch.are_deterministic_algorithms_enabled():
        values = Arguments(*values)._replace(deterministic=True)
    call, tensors = describe(q, k, v, values)
    gradients = empty_gradients(tensors, wanted)
    results = Results(out, lse, lse if remainder is None else remainder, grad_out, grad_lse)
    check_results(call, results, complete=remainder is not None)
    dispatch.backward(call, tensors, results, gradients, complete=remainder is not None)
    return tuple(q.new_empty(0) if grad is None else grad for grad in gradients)


def _no_backward(grad: Tensor, size: Sequence[int], dtype: torch.dtype, reason: str) -> Tensor:
    raise NotImplementedError(reason)


forward = define_attention("_forward", "bool with_lse", "Tensor out, Tensor lse", _forward, fake.forward)
forward_out = define_attention("_forward_out", "Tensor(a!) out", "", run_forward_out, _traced_forward_out)
# The forward of a call that will be differentiated. It returns its seed too, so that a checkpoint which keeps this op's
# results also keeps their dropout, whatever the generator gives when the rest is recomputed.
forward_with_remainder = define_attention(
    "_forward_with_remainder",
    "",
    "Tensor out, Tensor lse, Tensor remainder, Tensor used_seed",
    _forward_with_remainder,
    fake.forward_with_remainder,
)
# `wanted` and the results follow meta.outputs.Gradients. A gradient that is not wanted has no elements.
_INCOMING = "Tensor grad_out, Tensor? grad_lse, bool[] wanted"
_GRADIENTS = "Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_attn_mask, Tensor grad_sinks"
backward_with_remainder = define_attention(
    "_backward_with_remainder",
    f"Tensor out, Tensor lse, Tensor remainder, {_INCOMING}",
    _GRADIENTS,
    run_backward_with_remainder,
    fake.backward_with_remainder,
)
# For stored programs. It has to run the forward again.
backward = define_attention(
    "_backward", f"Tensor out, Tensor lse, {_INCOMING}", _GRADIENTS, run_backward, fake.backward
)
quantize = opaque(
    "_quantize",
    f"(Tensor x, str role, {schema_of(StagingArguments._fields)}) -> Tensor[]",
    run_quantize,
    _traced_quantize,
)
# These two ignore `precision`, which follows from whether v is a form.
staged = define_attention("_staged", "", "Tensor out, Tensor lse", run_staged, fake.staged, "Tensor[]")
staged_out = define_attention(
    "_staged_out", "Tensor(a!) out", "Tensor lse", run_staged_out, _traced_staged_out, "Tensor[]"
)
# The gradient of a call that has none. It raises when it runs, and not when a compiler traces the backward ahead.
no_backward = opaque(
    "_no_backward",
    "(Tensor grad, SymInt[] size, ScalarType dtype, str reason) -> Tensor",
    _no_backward,
    fake.no_backward,
)

register_vmap(forward, ["out", "lse"], attention_fold)
register_vmap(forward_with_remainder, ["out", "lse", "remainder", "seed"], attention_fold)
register_vmap(backward, Gradients._fields, attention_fold)
register_vmap(backward_with_remainder, Gradients._fields, attention_fold)

CHECKPOINT_OPS = (forward_with_remainder, forward)
"""The ops that a selective checkpoint's policy sees for a call of `flash`, `sage` or `fp8`, with or without lse."""
