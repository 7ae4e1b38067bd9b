"""Hands a backward pass to its back end, with a forward's results that agree with the scores it will rebuild."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ..backends import torch as plain
from ..meta.backward import BackwardCall, Results, backward_of
from ..meta.call import Call, Tensors
from ..meta.outputs import Gradients, empty_with_remainder
from ..meta.rotary import Rotary
from ..meta.staging import Staging
from . import operands
from .choice import Choice, backend_named, choose, wanted_backend
from .precision import is_surely_exact
from .run import choose_aloud, forward


def check_backward(call: Call, mask_gradient: bool) -> None:
    """Raise now if a named back end is going to refuse the gradients."""
    if wanted_backend(call) != "auto":
        choose(call)
        choose(backward_of(call, mask_gradient))


def foresee(call: Call | Staging | Rotary, needs_gradients: bool, mask: Tensor | None) -> Choice[Any]:
    """What a call of a public op will get. Raises what that call would, for its backward too."""
    if needs_gradients and type(call) is Call and not call.staged and call.dtype != torch.float8_e4m3fn:
        check_backward(call, mask is not None and mask.requires_grad)
        return choose(call, saves=True)
    return choose(call)


def backward_backend(choice: Choice[Call], backend: str) -> str:
    """The back end of the gradients of q, k and v, for a forward that was given this `backend` argument."""
    return choose(backward_of(dataclasses.replace(choice.call, backend=backend), False)).backend


def backward(call: Call, tensors: Tensors, results: Results, gradients: Gradients, complete: bool = True) -> None:
    """Write each of the contiguous `gradients` that is not None. Incomplete results hold only the two gradients."""
    choice: Choice[BackwardCall] = choose_aloud(backward_of(call, gradients.attn_mask is not None))
    job, device = choice.call, choice.device
    is_empty = 0 in (call.batch, call.heads, call.q_len, call.k_len)
    if is_empty or (job.backend, job.precision) == ("torch", "exact"):  # which reads no result of the forward
        plain.backward(job, device, tensors, results, gradients)
        return
    if job.backend != "torch":
        tensors = operands.for_kernels(job, tensors)
    if not (complete and _ran_alike(call, choice)):
        out, lse, remainder = empty_with_remainder(call, tensors.q)
        forward(_forward_of(job), tensors, out, lse, remainder)
        results = results._replace(out=out, lse=lse, remainder=remainder)
    if job.backend == "torch":
        plain.backward(job, device, tensors, results, gradients)
        return
    results = operands.results_for_kernels(job, results)
    targets = _targets(tensors, results.lse, gradients)
    backend_named(job.backend).backward(job, device, tensors, results, targets)
    if tensors.sinks is not None and targets.sinks is not None:
        targets = targets._replace(sinks=_sinks_gradient(tensors.sinks, results, targets.sinks))
    for gradient, target in zip(gradients, targets, strict=True):
        if gradient is None or target is None or target is gradient:
            continue
        if target.data_ptr() != gradient.data_ptr():
            gradient.copy_(target.view(gradient.shape))


def takes_given_lse(call: Call, mask_gradient: bool) -> bool:
    """Whether `backward` rebuilds probabilities from the lse that it is given, so that it may be over more keys than k.

    The `torch` back end takes its own softmax over k, and so does a backward that repeats the forward. The fp8 recipe
    counts on each row of dS adding up to dlse.
    """
    if choose(call).backend == "torch":
        return False
    choice = choose(backward_of(call, mask_gradient))
    return choice.precision == "exact" and _ran_alike(call, choice)


def _ran_alike(call: Call, choice: Choice[BackwardCall]) -> bool:
    """Whether the forward had the backward's precision and back end. Another back end rounds its scores otherwise."""
    exact = call.precision == "auto" and is_surely_exact(call, choice.device)
    return (exact or call.precision == choice.precision) and choose(call, saves=True).backend == choice.backend


@functools.lru_cache(maxsize=1024)
def _forward_of(job: BackwardCall) -> Call:
    return Call(**{field.name: getattr(job, field.name) for field in dataclasses.fields(Call)})


def _targets(tensors: Tensors, lse: Tensor, gradients: Gradients) -> Gradients:
    """What a kernel writes to: the gradients themselves where it can, and otherwise temporaries."""
    dq, dk, dv = (
        grad if grad is not None and operands.has_aligned_rows(grad) else operands.empty_with_aligned_rows(x)
        for x, grad in zip(tensors[:3], gradients[:3], strict=True)
    )
    mask = gradients.attn_mask
    if mask is not None:
        mask = mask.zero_() if mask.dtype == torch.float32 else torch.zeros_like(mask, dtype=torch.float32)
        mask = mask[(None,) * (4 - mask.ndim)]
    return Gradients(dq, dk, dv, mask, None if gradients.sinks is None else torch.empty_like(lse))


def _sinks_gradient(sinks: Tensor, results: Results, delta: Tensor) -> Tensor:
    """A sink is a key with no value, so its dS is -P * delta."""
    p = (sinks[:, None] - results.lse).sub_(results.remainder).clamp_(max=0).exp_()
    terms = p.mul_(delta).masked_fill_(results.lse == -torch.inf, 0)
    return terms.sum((0, 2) if terms.ndim == 3 else 1).neg_()
