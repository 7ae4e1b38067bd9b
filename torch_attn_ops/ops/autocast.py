"""Autocast: q, k and v are cast as SDPA casts them, and nothing else is."""

from typing import Any

import torch
from torch import Tensor

from ..meta.overlap import check_overlap
from .autograd import refuse_gradient
from .library import implement
from .private import traced_footprint, without_key

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as the ops would take it here and now."""
    kind = tensor.device.type
    eligible = kind in _DEVICE_TYPES and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else tensor


def register_autocast(name: str, op: Any) -> None:
    # torch.library.register_autocast takes no keyword arguments, casts masks too, and fixes one dtype.
    for kind in _DEVICE_TYPES:
        _register(name, op, f"Autocast{kind.upper()}")


def _register(name: str, op: Any, key: str) -> None:
    disabled = without_key(key)

    def kernel(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, **options: Any) -> Any:
        inputs = autocast(q), autocast(k), autocast(v)
        with disabled():
            if out is None:
                return op(*inputs, **options)
            # The op sees only the copies.
            check_overlap(
                traced_footprint(out), {n: traced_footprint(x) for n, x in zip("qkv", (q, k, v), strict=True)}
            )
            if out.dtype == q.dtype != inputs[0].dtype:  # so that out may still be q
                refuse_gradient(out=out)
                return out.copy_(op(*inputs, inputs[0].new_empty(out.shape), **options))
            return op(*inputs, out, **options)

    implement(name, key, kernel)
