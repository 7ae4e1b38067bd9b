"""Registers a public op from its function, whose signature is the op's schema."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

from torch import Tensor

from ..meta.call import Call
from ..meta.checks import check_strided
from ..meta.rotary import Rotary
from ..meta.staging import Staging
from .autocast import Cast, autocast, register_autocast
from .library import define, implement, parameters, schema_of

Function = TypeVar("Function", bound=Callable[..., Any])
Rehearsal = Callable[[dict[str, Any], dict[str, Any]], Call | Staging | Rotary]


class Public(NamedTuple):
    function: Callable[..., Any]
    rehearse: Rehearsal  # given the inputs and the options by name, makes the op's checks and describes the call
    cast: Cast | None  # what autocast does to the arguments


PUBLIC: dict[object, Public] = {}  # by function, and by op

_INPUT_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Sequence[Tensor]: "Tensor[]",
    Tensor | Sequence[Tensor]: "Tensor[]",
}
_WRITTEN = {"out": "(a!)", "k_cache": "(a!)", "v_cache": "(b!)"}


def publish(
    function: Callable[..., Any],
    returns: str,
    composite: Callable[..., Any],
    rehearse: Rehearsal,
    cast: Cast | None = autocast,
    maps: bool = False,
) -> None:
    """Register the op that the function calls, and spell out the function's options for help() and inspect.

    The function ends in `**options: Unpack[...]`. The composite gets the dispatch keys before the op's arguments.
    `maps` says that its inner ops have rules for `torch.vmap`.
    """
    name, signature = function.__name__, inspect.signature(function)
    *inputs, options = signature.parameters.values()
    names = list(get_args(options.annotation)[0].__annotations__)
    typed = ", ".join(f"{_INPUT_TYPES[p.annotation]}{_WRITTEN.get(p.name, '')} {p.name}" for p in inputs)
    op = define(name, f"({typed}, *, {schema_of(names)}) -> {returns}")
    implement(name, "CompositeImplicitAutograd", composite, with_keyset=True)
    if cast is not None:
        register_autocast(name, op, [p.name for p in inputs], _explained(cast))
    if maps:
        # On vmap's mode and not on its tensors, so that it sees dropout's draw even in a call with no mapped input.
        implement(name, "FuncTorchVmapMode", _under_vmap(composite, [p.name for p in inputs], cast), with_keyset=True)
    vars(function)["__signature__"] = signature.replace(parameters=inputs + parameters(names))
    PUBLIC.update(dict.fromkeys((function, op, op.overloadpacket), Public(function, rehearse, cast)))


def _explained(cast: Cast) -> Cast:
    """A cast comes before the op's checks, and may trip over a tensor that they would refuse by name."""

    def explained(inputs: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return cast(inputs, options)
        except Exception:
            check_strided({**inputs, **options})
            raise

    return explained


def _under_vmap(composite: Callable[..., Any], inputs: Sequence[str], cast: Cast | None) -> Callable[..., Any]:
    """vmap comes before autocast, which the inner ops do not have."""

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        given = dict(zip(inputs, args, strict=True))
        return composite(keys, *(given if cast is None else cast(given, options)).values(), **options)

    return kernel
