"""Autocast: q, k and v are cast as SDPA casts them, and nothing else is. Of a form, that casts the tag."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meta.checks import check_given
from ..meta.overlap import check_overlap, named_tensors
from .autograd import refuse_gradient
from .library import implement
from .private import traced_footprint, without_key

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def autocast(inputs: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """An op's positional arguments, by name, as it would take them here and now.

    An out in the dtype that q came in, which may be q itself, is replaced by a temporary.
    """
    check_given(**inputs)
    cast = {name: _cast(x) for name, x in inputs.items() if name != "out"}
    if "out" not in inputs:
        return cast
    q, new_q, out = inputs["q"], cast["q"], inputs["out"]
    # The op sees only the copies, and so cannot make these checks.
    others = {name: traced_footprint(x) for name, x in named_tensors({**inputs, **options}) if name != "out"}
    check_overlap(traced_footprint(out), others)
    if isinstance(q, Tensor):
        refuse_gradient(out=out)
    elif q:
        q, new_q = q[-1], new_q[-1]
    is_stale = isinstance(q, Tensor) and out.dtype == q.dtype != new_q.dtype
    return cast | {"out": out.new_empty(out.shape, dtype=new_q.dtype) if is_stale else out}


def _cast(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return [*x[:-1], *map(_cast, x[-1:])]
    kind = x.device.type
    if kind not in _DEVICE_TYPES or not torch.is_autocast_enabled(kind):
        return x
    dtype = torch.get_autocast_dtype(kind)
    return x.to(dtype) if x.dtype != dtype and x.dtype in _CASTABLE else x


def register_autocast(name: str, op: Any, inputs: Sequence[str]) -> None:
    # torch.library.register_autocast takes no keyword arguments, casts masks too, and fixes one dtype.
    for kind in _DEVICE_TYPES:
        _register(name, op, inputs, f"Autocast{kind.upper()}")


def _register(name: str, op: Any, inputs: Sequence[str], key: str) -> None:
    disabled = without_key(key)

    def kernel(*args: Any, **options: Any) -> Any:
        given = dict(zip(inputs, args, strict=True))
        cast = autocast(given, options)
        with disabled():
            result = op(*cast.values(), **options)
            if cast.get("out") is given.get("out"):
                return result
            out = given["out"].copy_(cast["out"])
            return out if isinstance(result, Tensor) else (out, *result[1:])

    implement(name, key, kernel)
