"""Autocast: q, k and v are cast as SDPA casts them, and nothing else is."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meta.checks import check_given
from ..meta.overlap import check_overlap
from .autograd import refuse_gradient
from .library import implement
from .private import traced_footprint, without_key

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def autocast(tensors: Sequence[Tensor], options: Mapping[str, Any]) -> list[Tensor]:
    """q, k, v and any out, as the ops would take them here and now.

    An out in the dtype that q came in, which may be q itself, is replaced by a temporary.
    """
    check_given(*tensors)
    cast = [_cast(x) for x in tensors[:3]]
    if len(tensors) == 3:
        return cast
    q, k, v, out = tensors
    # The op sees only the copies, and so cannot make these checks.
    inputs = {name: x for name, x in dict(q=q, k=k, v=v, **options).items() if isinstance(x, Tensor)}
    check_overlap(traced_footprint(out), {name: traced_footprint(x) for name, x in inputs.items()})
    refuse_gradient(out=out)
    return [*cast, out.new_empty(out.shape, dtype=cast[0].dtype) if out.dtype == q.dtype != cast[0].dtype else out]


def _cast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    if kind not in _DEVICE_TYPES or not torch.is_autocast_enabled(kind):
        return tensor
    dtype = torch.get_autocast_dtype(kind)
    return tensor.to(dtype) if tensor.dtype != dtype and tensor.dtype in _CASTABLE else tensor


def register_autocast(name: str, op: Any) -> None:
    # torch.library.register_autocast takes no keyword arguments, casts masks too, and fixes one dtype.
    for kind in _DEVICE_TYPES:
        _register(name, op, f"Autocast{kind.upper()}")


def _register(name: str, op: Any, key: str) -> None:
    disabled = without_key(key)

    def kernel(*tensors: Tensor, **options: Any) -> Any:
        cast = autocast(tensors, options)
        with disabled():
            result = op(*cast, **options)
            return tensors[3].copy_(result) if len(cast) > 3 and cast[3] is not tensors[3] else result

    implement(name, key, kernel)
