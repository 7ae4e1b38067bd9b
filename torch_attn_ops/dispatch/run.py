"""Hands a call to its back end, with tensors that the back end can address."""

import warnings

import torch
from torch import Tensor

from ..backends import torch as plain
from ..meta.call import Call, Tensors
from ..meta.outputs import Gradients
from .choice import Choice, backend_named, choose
from .probe import probe

_warned: set[tuple[torch.device, str]] = set()


def forward(call: Call, tensors: Tensors, out: Tensor, lse: Tensor | None) -> None:
    """Write attention into `out`, which has any strides and may be q itself, and into the contiguous `lse`."""
    choice = choose(call)
    if choice.warning is not None:
        _warn_once(choice, choice.warning)
    call, device = choice.call, choice.device
    if call.backend == "torch" or call.k_len == 0 or out.numel() == 0:
        plain.forward(call, device, tensors, out, lse)
        return
    q, k, v = tensors[:3]
    if not (_has_aligned_rows(q) and _has_aligned_rows(k) and _has_aligned_rows(v)):
        tensors = tensors._replace(q=_with_aligned_rows(q), k=_with_aligned_rows(k), v=_with_aligned_rows(v))
    target = out if _has_aligned_rows(out) else out.new_empty(out.shape)
    backend_named(call.backend).forward(call, device, tensors, target, lse)
    if target is not out:
        out.copy_(target)


def backward(
    call: Call,
    tensors: Tensors,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    gradients: Gradients,
) -> None:
    """Write each of `gradients` that is not None. Only the torch back end has a backward, so it serves every call."""
    plain.backward(call, probe(call.device), tensors, out, lse, grad_out, grad_lse, gradients)


def _warn_once(choice: Choice, message: str) -> None:
    key = choice.call.device, choice.backend
    if key not in _warned:
        _warned.add(key)
        warnings.warn(message, stacklevel=2)


def _has_aligned_rows(tensor: Tensor) -> bool:
    *outer, last = tensor.stride()
    bits = 0
    for stride in outer:
        bits |= stride
    return last == 1 and (bits * tensor.element_size() | tensor.data_ptr()) % 16 == 0


def _with_aligned_rows(tensor: Tensor) -> Tensor:
    # Not contiguous(), which keeps a misaligned pointer, and odd strides on dimensions of size 1.
    return tensor if _has_aligned_rows(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)
