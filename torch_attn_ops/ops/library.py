"""The `attn` namespace, and schemas derived from Python annotations.

Ops are registered on a plain Library: `torch.library.custom_op` imports Dynamo on an op's first call.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meta.arguments import Arguments
from ..meta.cache_arguments import CacheArguments
from ..meta.rotary_arguments import RotaryArguments
from ..meta.staging_arguments import StagingArguments
from ..private.compiler import hide_from_dynamo
from ..private.dispatcher import argument_names

LIBRARY = torch.library.Library("attn", "FRAGMENT")

_SCHEMA_TYPES: dict[object, str] = {
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    float: "float",
    float | None: "float?",
    str: "str",
    Sequence[int] | None: "SymInt[]?",
}
# A name has the same type and default wherever it occurs.
_KNOWN = {
    name: parameter
    for arguments in (Arguments, StagingArguments, CacheArguments, RotaryArguments)
    for name, parameter in inspect.signature(arguments).parameters.items()
}


def parameters(names: Iterable[str]) -> list[inspect.Parameter]:
    """The named arguments of the inner ops, with their types and defaults, as keyword-only parameters."""
    return [_KNOWN[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in names]


def schema_of(names: Iterable[str]) -> str:
    """Those `parameters`, as they are written in a schema."""
    return ", ".join(f"{_SCHEMA_TYPES[p.annotation]} {p.name}={p.default!r}" for p in parameters(names))


def named_arguments(op: Any, args: Sequence[Any]) -> dict[str, Any]:
    """An op's positional arguments by name. The dispatcher leaves out trailing defaults, and so does this."""
    return dict(zip(argument_names(op), args, strict=False))


def picked(kind: Any, given: Mapping[str, Any]) -> Any:
    """One of the tuples of arguments, such as `Arguments`, from among an op's named ones."""
    return kind(**{name: given[name] for name in kind._fields if name in given})


def define(name: str, schema: str) -> Any:
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.attn, name).default


def implement(name: str, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    hide_from_dynamo(kernel)
    LIBRARY.impl(name, kernel, key, with_keyset=with_keyset)
