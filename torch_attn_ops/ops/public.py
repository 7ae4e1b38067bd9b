"""Registers a public op from its function, whose signature is the op's schema."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

from torch import Tensor

from ..meta.call import Call
from ..meta.rotary import Rotary
from ..meta.staging import Staging
from .autocast import Cast, autocast, register_autocast
from .library import define, implement, parameters, schema_of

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
) -> None:
    """Register the op that the function calls, and spell out the function's options for help() and inspect.

    The function ends in `**options: Unpack[...]`. The composite gets the dispatch keys before the op's arguments.
    """
    name, signature = function.__name__, inspect.signature(function)
    *inputs, options = signature.parameters.values()
    names = list(get_args(options.annotation)[0].__annotations__)
    typed = ", ".join(f"{_INPUT_TYPES[p.annotation]}{_WRITTEN.get(p.name, '')} {p.name}" for p in inputs)
    op = define(name, f"({typed}, *, {schema_of(names)}) -> {returns}")
    implement(name, "CompositeImplicitAutograd", composite, with_keyset=True)
    if cast is not None:
        register_autocast(name, op, [p.name for p in inputs], cast)
    vars(function)["__signature__"] = signature.replace(parameters=inputs + parameters(names))
    PUBLIC.update(dict.fromkeys((function, op, op.overloadpacket), Public(function, rehearse, cast)))
