"""The dispatcher's keys, and the schemas of its ops."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

OP_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)


def _keys(*names: str) -> torch.DispatchKeySet:
    return functools.reduce(operator.or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, n)) for n in names))


_PLAIN = {_keys(*keys).raw_repr() for kind in ("CPU", "CUDA") for keys in ([kind], [kind, f"Autograd{kind}"])}
_ABOVE_AUTOGRAD = {_keys(kind, f"Autograd{kind}").raw_repr() for kind in ("CPU", "CUDA")}


def is_plain(keys: torch.DispatchKeySet) -> bool:
    """Whether only autograd lies between a call and its device: no tracer, mode, transform or tensor subclass."""
    return keys.raw_repr() in _PLAIN


def is_at_autograd(keys: torch.DispatchKeySet) -> bool:
    """Whether a call is plain, and the next kernel of an op that it calls would be that op's Autograd kernel."""
    return keys.raw_repr() in _ABOVE_AUTOGRAD


def without_key(key: str) -> Callable[[], Any]:
    """Makes context managers under which the dispatcher skips a key."""
    keys = _keys(key)
    return lambda: torch._C._ExcludeDispatchKeyGuard(keys)


def check_types(op: Any, *args: Any, **kwargs: Any) -> None:
    """Raise the dispatcher's own error unless the arguments fit the op's schema."""
    torch._C._check_schema_allow_fake_script_object(op._schema, *args, **kwargs)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_write]
