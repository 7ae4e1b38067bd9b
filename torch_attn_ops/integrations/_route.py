"""The `op` and `options` that every integration takes."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from .. import ops
from ..meta.arguments import Arguments
from ..meta.checks import check_choice, check_values
from ..ops.options import Fp8Options, Options, SageOptions

_KEYWORDS = {
    "sage": tuple(SageOptions.__annotations__),
    "flash": tuple(Options.__annotations__),
    "fp8": tuple(Fp8Options.__annotations__),
}
_WORDS = ("precision", "backend", "tensor_layout", "align")
_NUMBERS = ("dropout_p", "scale", "softcap", "window_size")


def check_route(op: str, options: Mapping[str, Any], decided: Collection[str] = ()) -> None:
    """Raise unless `op` names a family that takes these options. `decided` are those that the host's call sets."""
    if op not in _KEYWORDS:
        raise ValueError(f"op is {op!r}; it must be one of {', '.join(map(repr, _KEYWORDS))}")
    for name in options:
        if name not in _KEYWORDS[op]:
            raise TypeError(f"{op} has no option {name!r}")
        if name in decided:
            raise ValueError(f"{name} cannot be given here, because the model's own call decides it")
        if name in _WORDS:
            check_choice(name, options[name])
        elif name in _NUMBERS:
            check_values({**Arguments._field_defaults, name: options[name]})


def attend(op: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    out: Tensor = getattr(ops, op)(q, k, v, **options)
    return out
