"""Hands a call of the rotary to its back end, with tensors that the back end can address."""

from torch import Tensor

from ..backends import torch as plain
from ..meta.rotary import Rotary, RotaryTensors
from .choice import backend_named
from .operands import as_indices, as_tables, empty_with_aligned_rows, has_aligned_rows, with_aligned_rows
from .run import choose_aloud


def turn(rotary: Rotary, tensors: RotaryTensors, out: Tensor) -> None:
    """Write the turned x into the contiguous `out`."""
    choice = choose_aloud(rotary)
    rotary, device = choice.call, choice.device
    if tensors.offsets is not None and tensors.offsets.shape != (rotary.batch,):
        tensors = tensors._replace(offsets=tensors.offsets.expand(rotary.batch))
    if rotary.backend == "torch" or 0 in (out.numel(), rotary.batch, rotary.positions, rotary.rotary_dim):
        plain.turn(rotary, device, tensors, out)
        return
    cos, sin = as_tables(tensors.cos, tensors.sin)
    offsets, bounds = (None if x is None else as_indices(x) for x in (tensors.offsets, tensors.cu_seqlens))
    tensors = RotaryTensors(with_aligned_rows(tensors.x), cos, sin, offsets, bounds)
    target = out if has_aligned_rows(out) else empty_with_aligned_rows(out)
    backend_named(rotary.backend).turn(rotary, device, tensors, target)
    if target is not out:
        out.copy_(target)
