"""Hands a call to its back end, with tensors that the back end can address."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..backends import torch as plain
from ..meta.call import Call, Tensors
from ..meta.rotary import Rotary
from ..meta.staging import Form, Staging
from ..meta.staging_arguments import StagingArguments
from . import operands
from .choice import Choice, backend_named, choose

_warned: set[tuple[torch.device, str]] = set()


def forward(call: Call, tensors: Tensors, out: Tensor, lse: Tensor | None, remainder: Tensor | None = None) -> None:
    """Write attention into `out`, which has any strides and may be q itself, and the rest into contiguous tensors.

    Only a backward reads a remainder, so a call that has one goes where that backward can use its results.
    """
    choice = choose_aloud(call, remainder is not None)
    call, device = choice.call, choice.device
    if tensors.staged is not None:
        tensors = operands.with_whole_batch(call, tensors, tensors.staged)
    if call.backend == "torch" or 0 in (call.batch, call.k_len) or out.numel() == 0:
        with operands.writing(out):
            plain.forward(call, device, tensors, out, lse, remainder)
        return
    if not call.options and tensors.staged is None and operands.has_aligned_rows(*tensors[:3], out):
        backend_named(call.backend).forward(call, device, tensors, out, lse, remainder)
        return
    view = operands.aligned_view(out)
    target = operands.empty_with_aligned_rows(out) if view is None else view
    backend_named(call.backend).forward(call, device, operands.for_kernels(call, tensors), target, lse, remainder)
    if view is None:
        with operands.writing(out):
            out.copy_(target)


def stage(staging: Staging, x: Tensor, arguments: StagingArguments, form: Form) -> None:
    """Write x's quantized form."""
    choice = choose_aloud(staging)
    sources = operands.sources(staging, x, arguments)
    if choice.backend == "torch" or x.numel() == 0:
        plain.stage(choice.call, choice.device, sources, form)
    else:
        sources = sources._replace(x=operands.with_aligned_rows(sources.x))
        backend_named(choice.backend).stage(choice.call, choice.device, sources, form)


def choose_aloud(call: Call | Staging | Rotary, saves: bool = False) -> Choice[Any]:
    """`choose`, with the choice's warning given once for each device and back end."""
    choice = choose(call, saves)
    if choice.warning is not None and (key := (call.device, choice.backend)) not in _warned:
        _warned.add(key)
        warnings.warn(choice.warning, stacklevel=2)
    return choice
