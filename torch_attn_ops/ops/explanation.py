"""Asks what a call would get, without making it."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor

from ..dispatch import Choice, foresee
from ..meta.checks import check_strided
from ..private.autograd import any_requires_grad
from ..private.dispatcher import check_types
from .public import PUBLIC
from .staging import listed


def explain(op: object, /, *args: Any, **kwargs: Any) -> Choice[Any]:
    """The back end and precision that `op(*args, **kwargs)` gets here and now, and why earlier back ends refuse it.

    `op` is one of `torch.ops.attn` or the function of the same name. The answer has `.backend`, `.precision` and
    `.refusals`, and prints well. Arguments that the op would reject raise the same error. Whether the call needs
    gradients counts too: on some cards that changes its back end.
    """
    if op not in PUBLIC:
        names = ", ".join(sorted({public.function.__name__ for public in PUBLIC.values()}))
        raise TypeError(f"op is {op!r}; it must be one of {names}, as a function or from torch.ops.attn")
    function, rehearse, cast = PUBLIC[op]
    signature = inspect.signature(function)
    options = signature.bind(*args, **kwargs).arguments
    inputs = {name: options.pop(name) for name, p in signature.parameters.items() if p.kind != p.KEYWORD_ONLY}
    for name, value in inputs.items():
        if signature.parameters[name].annotation is not Tensor:
            inputs[name] = listed(value) if op is function else value
        elif not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    check_types(getattr(torch.ops.attn, function.__name__).default, *inputs.values(), **options)
    check_strided(inputs | options)
    if options.get("window_size") is not None:  # the dispatcher takes any sequence of integers, and tensors too
        options["window_size"] = [operator.index(side) for side in options["window_size"]]
    for name, value in cast(inputs, options).items() if cast else ():
        (inputs if name in inputs else options)[name] = value
    # The description is not a shared one: the dispatcher has not converted the other values, and a real call must not
    # inherit 1 for 1.0.
    call = rehearse(inputs, options)
    needs_gradients = torch.is_grad_enabled() and any_requires_grad(*inputs.values(), **options)
    return foresee(call, needs_gradients, options.get("attn_mask"))
