"""Finds the length of each rank's run, and checks the whole call, so that a bad one raises on every rank alike."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...meta.arguments import Arguments, describe, hashable
from ...meta.call import Call, Tensors
from ...meta.lengths import check_lengths
from ...meta.outputs import Gradients
from ...ops.inner import opaque
from ...ops.library import schema_of
from ...private.handles import group_named
from ...private.sizes import assume
from ._transport import token_dimension

ARGUMENTS = schema_of(Arguments._fields)


def survey(
    method: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: "dist.ProcessGroup",
    runs_q: Sequence[int] | None,
    runs_k: Sequence[int] | None,
    arguments: Arguments,
) -> tuple[list[int], list[int]]:
    """Every rank's numbers of queries and of keys. Those that were not given are data to a compiler."""
    if runs_q is not None and runs_k is not None:
        _check_given(q, k, v, group.group_name, runs_q, runs_k, *arguments)
        return list(runs_q), list(runs_k)
    inputs = zip(Gradients._fields, (q, k, v, arguments.attn_mask, arguments.sinks), strict=True)
    wanted = [name for name, x in inputs if x is not None and x.requires_grad and torch.is_grad_enabled()]
    runs = _survey(q, k, v, group.group_name, f"{method} with gradients for [{', '.join(wanted)}]", *arguments).tolist()
    for count in runs:
        assume(count >= 0)
    return runs[0::2], runs[1::2]


def describe_with(inputs: Sequence[Tensor], counts: Sequence[int], values: tuple[Any, ...]) -> tuple[Call, Tensors]:
    """Check and describe the call that has these numbers of tokens in q, k and v."""
    dim = token_dimension(Arguments(*values))
    q, k, v = (
        x.new_empty(()).expand([count if at == dim else size for at, size in enumerate(x.shape)])
        for x, count in zip(inputs, counts, strict=True)
    )
    return describe(q, k, v, values, traced=any(isinstance(n, torch.SymInt) for x in (q, k, v) for n in x.shape))


def _counts(inputs: Sequence[Tensor], values: tuple[Any, ...]) -> list[int]:
    """A tensor with too few dimensions is left for `describe` to refuse."""
    dim = token_dimension(Arguments(*values))
    return [x.shape[dim] if x.ndim > dim else 0 for x in inputs]


def _compare(q: Tensor, k: Tensor, v: Tensor, name: str, purpose: str, *values: Any) -> Tensor:
    group, dim = group_named(name), token_dimension(Arguments(*values))
    shapes = {
        side: (["*" if at == dim else size for at, size in enumerate(x.shape)], x.dtype)
        for side, x in zip("qkv", (q, k, v), strict=True)
    }
    options = {
        option: (list(x.shape), x.dtype) if isinstance(x, Tensor) else hashable(x)
        for option, x in zip(Arguments._fields, values, strict=False)
        if isinstance(x, Tensor) or x != Arguments._field_defaults[option]
    }
    summary = f"{purpose}, {shapes | options}"
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else q.device
    own = torch.tensor([zlib.crc32(summary.encode()), *_counts((q, k, v), values)], device=device)
    table = own.new_empty(group.size(), len(own))
    dist.all_gather(list(table), own, group=group)
    digests, *counts = table.T.tolist()

    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise ValueError(
            f"the calls on ranks {others} differ from that on rank 0; all but the numbers of tokens must be the same, "
            f"and masks and lengths are those of the whole sequence. Rank {group.rank()} has {summary}"
        )
    if counts[1] != counts[2]:
        raise ValueError(f"v has runs of {counts[2]} tokens; they must be those of k, {counts[1]}")
    check_lengths(*describe_with((q, k, v), [sum(runs) for runs in counts], values))
    return table[:, 1:3].flatten().cpu().contiguous()


def _traced_compare(q: Tensor, k: Tensor, v: Tensor, name: str, *rest: Any) -> Tensor:
    return torch.empty(2 * group_named(name).size(), dtype=torch.int64, device="cpu")


def _check_shapes(
    q: Tensor, k: Tensor, v: Tensor, name: str, runs_q: list[int], runs_k: list[int], *values: Any
) -> tuple[Call, Tensors]:
    group = group_named(name)
    labels = ("runs_q", "q"), ("runs_k", "k"), ("runs_k", "v")
    for (label, side), runs, count in zip(labels, (runs_q, runs_k, runs_k), _counts((q, k, v), values), strict=True):
        if len(runs) != group.size() or any(n < 0 for n in runs):
            raise ValueError(f"{label} is {runs}; it must have a length for each of the {group.size()} ranks")
        if runs[group.rank()] != count:
            raise ValueError(f"{label} is {runs}, but rank {group.rank()} has {count} tokens of {side}")
    return describe_with((q, k, v), (sum(runs_q), sum(runs_k), sum(runs_k)), values)


def _check_runs(*args: Any) -> None:
    check_lengths(*_check_shapes(*args))


def _traced_check_runs(*args: Any) -> None:
    _check_shapes(*args)


_INPUTS = "Tensor q, Tensor k, Tensor v, str group"
# Gives each rank's number of queries and then of keys, on the CPU.
_survey = opaque("_survey_runs", f"({_INPUTS}, str purpose, {ARGUMENTS}) -> Tensor", _compare, _traced_compare)
_check_given = opaque(
    "_check_runs", f"({_INPUTS}, SymInt[] runs_q, SymInt[] runs_k, {ARGUMENTS}) -> ()", _check_runs, _traced_check_runs
)
