"""Gives the ops their rules for DTensor without importing it, which is slow and needs a build with distributed.

The rules are on the inner ops, below autograd, so decomposed programs and compiled ones get them too.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..meta.outputs import Gradients
from ..private.compiler import hide_from_dynamo
from . import attention, cache, merging, rotary, staging  # noqa: F401  (they define the ops)
from .late import when_imported
from .library import LIBRARY
from .public import PUBLIC

# For each result, the argument that it is laid out like.
_RESULTS: dict[str, Sequence[str]] = {
    "_forward": ("out", "lse"),
    "_forward_with_remainder": ("out", "lse", "remainder", "seed"),
    "_forward_out": (),
    "_backward": Gradients._fields,
    "_backward_with_remainder": Gradients._fields,
    "_cache_append": (),
    "_cache_attend": ("out", "lse"),
    "_rotary": ("out",),
}
_STAGED = ("_quantize", "_staged", "_staged_out")


def seed_of_part(seed: Tensor, part: int) -> Tensor:
    """Dropout numbers each call's sequences and heads from 0, so the parts of a divided call need different seeds."""
    return seed ^ (part * 0x9E3779B97F4A7C15 % 2**62)


def _rule(cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    from . import shards

    name = op.overloadpacket.__name__
    if name in _RESULTS:
        return shards.run(op, _RESULTS[name], args)
    if name == "_no_backward":
        return shards.no_backward(op, *args)
    if name in _STAGED:
        raise NotImplementedError(
            "the staged ops do not take DTensors; give them each rank's own part, from to_local()"
        )
    return op.decompose(*args, **kwargs)  # a public op, which under inference_mode gets here whole


@functools.cache  # a reload brings the same class
def _register(module: ModuleType) -> None:
    for name in {*_RESULTS, *_STAGED, "_no_backward", "merge", *(x.function.__name__ for x in PUBLIC.values())}:
        torch.library.register_torch_dispatch(f"attn::{name}", module.DTensor, _rule, lib=LIBRARY)


hide_from_dynamo(_rule)
when_imported("torch.distributed.tensor", _register)
