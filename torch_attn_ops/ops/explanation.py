"""Asks what a call would get, without making it."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..dispatch import Choice, choose
from ..meta.arguments import describe, positional
from ..meta.checks import check_choice
from ..meta.lengths import check_lengths
from .attention import PUBLIC
from .autocast import autocast
from .autograd import refuse_gradient, refuse_slopes_gradient
from .inner import check_destination
from .private import check_types, traced_footprint


def explain(op: object, /, *args: Any, **kwargs: Any) -> Choice:
    """The back end and precision that `op(*args, **kwargs)` gets here and now, and why earlier back ends refuse it.

    `op` is one of `torch.ops.attn` or the function of the same name. The answer has `.backend`, `.precision` and
    `.refusals`, and prints well. Arguments that the op would reject raise the same error.
    """
    if op not in PUBLIC:
        names = ", ".join(sorted({function.__name__ for function, _ in PUBLIC.values()}))
        raise TypeError(f"op is {op!r}; it must be one of {names}, as a function or from torch.ops.attn")
    function, fixed = PUBLIC[op]
    options = inspect.signature(function).bind(*args, **kwargs).arguments
    inputs = {name: options.pop(name) for name in ("q", "k", "v", "out") if name in options}
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if "precision" in options:
        check_choice("precision", options["precision"])
    check_types(getattr(torch.ops.attn, function.__name__).default, *args, **kwargs)
    q, k, v, *out = autocast(list(inputs.values()), options)
    # Not a shared Call: the dispatcher has not converted these values, and a real call must not inherit 1 for 1.0.
    call, tensors = describe(q, k, v, positional(options | fixed), traced=True)
    check_lengths(call, tensors)
    if out:
        refuse_gradient(**inputs, **options)
        check_destination(call, tensors, out[0], traced_footprint)
    refuse_slopes_gradient(tensors.alibi_slopes)
    return choose(call)
