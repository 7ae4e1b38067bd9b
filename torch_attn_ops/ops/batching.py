"""`torch.vmap` over the inner ops: the mapped dimension joins the batch, or else the heads, or else is looped over.

A forward and its backward must decide alike, since `precision="auto"` depends on the sizes. So the choice rests on the
call's inputs alone, and not on which gradients are wanted.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..meta.arguments import Arguments, describe
from ..meta.outputs import Gradients
from ..meta.rotary_arguments import RotaryArguments, describe_rotary
from ..meta.symbols import surely
from .library import LIBRARY, named_arguments, picked

Dims = dict[str, int]  # for each mapped argument, its mapped dimension

_LENGTHS = frozenset({"cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"})
_RANKS = {"attn_mask": 4, "alibi_slopes": 2, "offsets": 1}  # of those that broadcast, with every dimension written out


class Fold(NamedTuple):
    """The dimension of each argument and result that the mapped one joins. Those not named are the same for all."""

    axes: dict[str, int]
    size: int  # of that dimension in q or x, which is what broadcasts to it


def attention_fold(one: dict[str, Any], dims: Dims) -> Fold | None:
    call, tensors = describe(one["q"], one["k"], one["v"], picked(Arguments, one), traced=True)
    if tensors.seed is not None:  # dropout's mask depends on the numbers of the sequence and the head
        return None
    rows, sums = ("q", "k", "v", "out", "grad_out"), ("lse", "remainder", "grad_lse")
    terms = ("attn_mask", "alibi_slopes", "q_descale", "k_descale", "v_descale")
    if call.layout != "packed" and tensors.sinks is None:
        return Fold(dict.fromkeys((*rows, *sums, *terms, "seqused_q", "seqused_k"), 0), call.batch)
    if dims.keys() & _LENGTHS:
        return None
    axes = dict.fromkeys(rows, 2 if call.layout == "NHD" else 1) | dict.fromkeys(sums, int(call.layout != "packed"))
    return Fold(axes | dict.fromkeys(terms, 1) | {"sinks": 0}, call.heads)


def rotary_fold(one: dict[str, Any], dims: Dims) -> Fold | None:
    call, _ = describe_rotary(one["x"], one["cos"], one["sin"], picked(RotaryArguments, one), traced=True)
    if call.layout == "packed":
        return Fold({"x": 1}, call.heads) if dims.keys() == {"x"} else None
    return None if dims.keys() & {"cos", "sin"} else Fold({"x": 0, "offsets": 0}, call.batch)


def register_vmap(op: Any, results: Sequence[str], plan: Callable[[dict[str, Any], Dims], Fold | None]) -> None:
    """`results` names, for each result, the argument that it is laid out like. `plan` checks one sample's call."""
    torch.library.register_vmap(op, functools.partial(_mapped, op, results, plan), lib=LIBRARY)


def _mapped(op: Any, like: Sequence[str], plan: Any, info: Any, in_dims: Sequence[Any], *args: Any) -> Any:
    count = info.batch_size
    given = named_arguments(op, args)
    dims = {name: dim for name, dim in zip(given, in_dims, strict=True) if isinstance(dim, int)}
    given |= {name: given[name].movedim(dim, 0) for name, dim in dims.items()}
    one = given | {name: given[name].new_empty(()).expand(given[name].shape[1:]) for name in dims}

    def run(arguments: dict[str, Any]) -> Sequence[Tensor]:
        results = op(*arguments.values())
        return (results,) if isinstance(results, Tensor) else results

    fold = plan(one, dims)
    if fold is None:
        samples = [{name: given[name][at] for name in dims} for at in range(count)]
        samples = samples or [{name: torch.zeros_like(one[name]) for name in dims}]  # only for the results' shapes
        stacks = zip(*[run(given | sample) for sample in samples], strict=True)
        found: list[tuple[Tensor, int | None]] = [(torch.stack(stack)[:count], 0) for stack in stacks]
    else:
        wanted = [name for name, want in zip(Gradients._fields, given.get("wanted", ()), strict=False) if want]
        folded = {
            name: _folded(name, x if name in dims else x[None], fold, count, name in dims or name in wanted)
            for name, x in given.items()
            if name in fold.axes and x is not None
        }
        found = [
            _unfolded(name, x, one.get(name), fold, count) if _is_given(name, given, wanted) else (x, None)
            for name, x in zip(like, run(given | folded), strict=True)
        ]
    return found[0] if len(like) == 1 else tuple(zip(*found, strict=True))


def _is_given(result: str, given: dict[str, Any], wanted: list[str]) -> bool:
    """Otherwise the op returns a tensor with no elements in its place."""
    if "wanted" in given:
        return result in wanted
    return result != "seed" and (result != "lse" or given.get("with_lse", True))


def _folded(name: str, x: Tensor, fold: Fold, count: int, is_distinct: bool) -> Tensor:
    """x's first dimension has `count` samples, or one for all."""
    axis = fold.axes[name]
    x = x[(slice(None), *[None] * (_RANKS.get(name, x.ndim - 1) + 1 - x.ndim))].movedim(0, axis)
    shape = list(x.shape)
    if name == "attn_mask" and not is_distinct and surely(shape[axis + 1] == 1):
        return x.squeeze(axis)
    shape[axis : axis + 2] = count, fold.size if name in _RANKS else shape[axis + 1]
    whole = [*shape[:axis], count * shape[axis + 1], *shape[axis + 2 :]]
    if name == "attn_mask":  # flattening may copy, and must not fill in what a stride of 0 repeats
        for dim in {*range(x.ndim)} - {axis, axis + 1}:
            if surely(x.stride(dim) == 0) and surely(shape[dim] > 1):
                x, shape[dim] = x.narrow(dim, 0, 1), 1
    x = x.expand(shape).flatten(axis, axis + 1).expand(whole)
    return x[0] if name == "alibi_slopes" and axis == 1 and surely(x.shape[0] == 1) else x


def _unfolded(name: str, x: Tensor, one: Tensor | None, fold: Fold, count: int) -> tuple[Tensor, int]:
    axis = fold.axes[name]
    size = fold.size if one is None or name in _RANKS else one.shape[axis]
    x = x.unflatten(axis, (count, size))
    if name == "attn_mask" and one is not None:
        x = x.movedim(axis, 0).sum_to_size(count, *[1] * (4 - one.ndim), *one.shape)
        return x.reshape(count, *one.shape), 0
    return x, axis
