"""Autocast: q, k and v are cast as SDPA casts them, and nothing else is."""

from typing import Any

import torch
from torch import Tensor

from .library import implement
from .private import without_key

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

    def kernel(q: Tensor, k: Tensor, v: Tensor, *out: Tensor, **options: Any) -> Any:
        inputs = autocast(q), autocast(k), autocast(v)
        with disabled():
            return op(*inputs, *out, **options)

    implement(name, key, kernel)
