"""What torch function modes need in order to see all of a model's attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

# By the class of a higher-order op, those of its arguments that are functions and may hold attention.
_BODIES = {"TagActivationCheckpoint": (0,), "CondOp": (1, 2), "WhileLoopOp": (1,)}


def function_modes() -> list[Any]:
    """This thread's torch function modes, outermost first."""
    return [torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())]


def without_torch_function_check(function: Any) -> Callable[..., Any]:
    """A twin of one of `torch.nn.functional`'s that runs its body under a mode, and does not hand itself to the mode.

    The twin's globals have no `__name__`, or Dynamo would look them up in that module.
    """
    names = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    names["has_torch_function"] = lambda tensors: False
    return type(function)(function.__code__, names, function.__name__, function.__defaults__)  # type: ignore[no-any-return]


def wrap_recomputation(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on each `torch.utils.checkpoint`, as it runs its forward, has `wrap` replace what it will run again."""
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    reentrant: Any = torch.utils.checkpoint.CheckpointFunction
    start, forward = frame.__init__, reentrant.forward

    @functools.wraps(start)
    def wrapping_start(self: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        start(self, wrap(recompute), *args, **kwargs)

    @functools.wraps(forward)
    def wrapping_forward(ctx: Any, *args: Any) -> Any:
        results = forward(ctx, *args)
        ctx.run_function = wrap(ctx.run_function)
        return results

    frame.__init__, reentrant.forward = wrapping_start, staticmethod(wrapping_forward)


def run_under(mode: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`with mode`, also in a traced checkpoint, where Dynamo would refuse the push and the pop as side effects."""
    if not torch.compiler.is_dynamo_compiling():
        with mode:
            return function(*args, **kwargs)
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    unchecked(torch._C._push_on_torch_function_stack, mode)
    try:
        return function(*args, **kwargs)
    finally:
        unchecked(torch._C._pop_torch_function_stack)


def traceable_under(mode: Any, func: Any, args: Any) -> tuple[Any, Any]:
    """The function and arguments with which a mode that Dynamo is tracing passes a call on."""
    if func is Tensor.unflatten:  # torch 2.11 cannot trace this method's body
        return lambda tensor, *rest, **named: tensor.unflatten(*rest, **named), args
    if not isinstance(func, torch._ops.HigherOrderOperator):
        return func, args
    # The op's bodies would be traced with the mode off. A nested compile region takes no closure, and is inlined.
    if type(func).__name__ == "InvokeSubgraphHOP":
        return _body_under(mode, args[0]), args[1:]
    bodies = _BODIES.get(type(func).__name__, ())
    return func, [_body_under(mode, arg) if at in bodies else arg for at, arg in enumerate(args)]


def _body_under(mode: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: run_under(mode, body, *args, **kwargs)
