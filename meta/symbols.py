"""Arithmetic on sizes that may be symbolic. Nothing here adds a guard, which would narrow a program's dynamic shapes.

Fake ops see such sizes, and so does the host code of the Triton back end while a program is being lowered.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from ..private.sizes import hint

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value", int, bool)

# Set while a program is being lowered, to what takes the launches. Tensors then have no memory.
RECORDER: ContextVar[Callable[..., None] | None] = ContextVar("recorder", default=None)
_ASSUMED: ContextVar[list[Any] | None] = ContextVar("assumed", default=None)


def surely(condition: bool | torch.SymBool) -> bool:
    """Whether a condition holds whatever the symbolic sizes turn out to be.

    A fault that depends on those sizes is left to the real op, which runs the same checks.
    """
    in_dynamo = is_dynamo_compiling()  # which passes a symbolic condition off as a bool
    if isinstance(condition, bool) and not in_dynamo:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports sympy, which is slow

    if statically_known_true(condition):
        return True
    if in_dynamo or (assumed := _ASSUMED.get()) is None:
        return False
    holds, opposite = example(cast(bool, condition)), torch.sym_not(condition)
    if not statically_known_true(opposite):
        assumed.append(condition if holds else opposite)
    return holds


@contextlib.contextmanager
def assuming() -> Iterator[list[Any]]:
    """For checks that no real op will repeat: `surely` goes by the example, and this lists what it took to be true."""
    assumed: list[Any] = []
    with setting(_ASSUMED, assumed):
        yield assumed


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def example(value: Value) -> Value:
    """Its value for the inputs that are being traced, or 0 if it depends on data. Only for choices of speed."""
    return value if isinstance(value, int) else cast(Value, hint(value) or 0)


def least(*sizes: int) -> int:
    return functools.reduce(cast(Any, torch.sym_min), sizes)


def most(*sizes: int) -> int:
    return functools.reduce(cast(Any, torch.sym_max), sizes)


def cached(function: Function) -> Function:
    """`lru_cache`, but for calls with symbolic sizes, which do not hash."""
    remembered = functools.lru_cache(maxsize=1024)(function)

    @functools.wraps(function)
    def lookup(*args: Any) -> Any:
        return function(*args) if RECORDER.get() else remembered(*args)

    return cast(Function, lookup)
