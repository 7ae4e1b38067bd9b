"""Autocast: q, k and v are cast as SDPA casts them, and nothing else is. Of a form, that casts the tag.

A KV cache is never cast, since the copy would get the new tokens. What goes with it takes its dtype instead.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meta.checks import check_given
from ..meta.overlap import check_overlap, named_tensors
from ..private.dispatcher import without_key
from .autograd import refuse_gradient
from .library import implement
from .views import traced_footprint

# Given an op's positional arguments and its options, by name: all of the former, and any of the latter that change.
Cast = Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]]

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


def autocast_to_cache(inputs: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    check_given(**inputs)
    given, dtype = {**inputs, **options}, inputs["k_cache"].dtype
    if dtype == torch.float64:
        return dict(inputs)
    names = [name for name in ("q", "k", "v", "qv") if given.get(name) is not None]
    return {**inputs, **{name: _cast(given[name], dtype if dtype in _CASTABLE else None) for name in names}}


def _cast(x: Any, dtype: torch.dtype | None = None) -> Any:
    if not isinstance(x, Tensor):
        return [*x[:-1], *map(_cast, x[-1:])]
    kind = x.device.type
    if kind not in _DEVICE_TYPES or not torch.is_autocast_enabled(kind):
        return x
    dtype = dtype or torch.get_autocast_dtype(kind)
    return x.to(dtype) if x.dtype != dtype and x.dtype in _CASTABLE else x


def register_autocast(name: str, op: Any, inputs: Sequence[str], rule: Cast) -> None:
    # torch.library.register_autocast takes no keyword arguments, casts masks too, and fixes one dtype.
    for kind in _DEVICE_TYPES:
        _register(name, op, inputs, rule, f"Autocast{kind.upper()}")


def _register(name: str, op: Any, inputs: Sequence[str], rule: Cast, key: str) -> None:
    disabled = without_key(key)

    def kernel(*args: Any, **options: Any) -> Any:
        given = dict(zip(inputs, args, strict=True))
        cast = rule(given, options)
        with disabled():
            result = op(**options | cast)
            if cast.get("out") is given.get("out"):
                return result
            out = given["out"].copy_(cast["out"])
            return out if isinstance(result, Tensor) else (out, *result[1:])

    implement(name, key, kernel)
