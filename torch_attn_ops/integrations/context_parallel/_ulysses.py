"""Ulysses: each rank takes a run of the query heads, with the KV heads that those use, over the whole sequence."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...meta.arguments import Arguments
from ...meta.checks import DESCALES
from ...ops import inner
from ...ops.attention import draw_seed
from ...ops.autograd import needs_graph
from ...ops.library import implement
from ...ops.sharding import seed_of_part
from ...private.autograd import Formula, below_autograd, recording
from ...private.compiler import hide_from_dynamo
from ...private.handles import group_named
from ._transport import Share, collect, laid_out, spread, token_dimension, tokens_first

Heads = tuple[int, int]  # start and stop


def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, group: "dist.ProcessGroup", runs_q: list[int], runs_k: list[int], given: Arguments
) -> Tensor:
    dim, rank, size = token_dimension(given), group.rank(), group.size()
    heads, kv_heads = (tokens_first(x, dim).shape[2] for x in (q, k))
    each = heads // kv_heads if heads else 1
    owned = [(heads * at // size, heads * (at + 1) // size) for at in range(size)]
    used = [_kv_heads(span, each) for span in owned[:-1]] + [(owned[-1][0] // each, kv_heads)]
    ends_q, ends_k = ([end for span in spans for end in span] for spans in (owned, used))
    lengths = [x.shape[dim] for x in (q, k, v)]
    totals = [sum(runs_q), sum(runs_k), sum(runs_k)]
    # As "NHD", the output of a batch of one is ready to send.
    inputs = [x.transpose(1, 2) if dim == 2 else x for x in (q, k, v)]
    runs, ends = runs_q + runs_k + runs_k, ends_q + ends_k + ends_k
    q, k, v = _trade(inputs, lengths, totals, runs, ends, True, False, group.group_name, rank)

    seed = draw_seed(q) if given.dropout_p else None
    outs = []
    for span in _even_parts(owned[rank], each):
        kv_span = _kv_heads(span, each)
        arguments = _for_heads(given, span, kv_span, heads)._replace(
            tensor_layout="NHD", seed=None if seed is None else seed_of_part(seed, span[0])
        )
        keys, values = (_narrow(x, -2, kv_span, used[rank][0]) for x in (k, v))
        outs.append(inner.forward(_narrow(q, -2, span, owned[rank][0]), keys, values, False, *arguments)[0])
    out = outs[0] if len(outs) == 1 else torch.cat(outs, -2)
    result: Tensor = _trade([out], lengths[:1], totals[:1], runs_q, ends_q, False, dim == 2, group.group_name, rank)[0]
    return result.transpose(1, 2) if dim == 2 else result


def _kv_heads(span: Heads, each: int) -> Heads:
    first = span[0] // each
    return first, (span[1] + each - 1) // each if span[1] > span[0] else first


def _even_parts(span: Heads, each: int) -> list[Heads]:
    """A call's KV heads all serve as many query heads, so a group that is cut short needs a call of its own.

    A rank with no heads makes one empty call, which ties its output to its inputs for the backward.
    """
    start, stop = span
    first = min((start + each - 1) // each * each, stop)
    last = max(stop // each * each, first)
    return [(a, b) for a, b in ((start, first), (first, last), (last, stop)) if b > a] or [span]


def _narrow(x: Tensor, dim: int, span: Heads, first: int = 0) -> Tensor:
    return x if span[1] - span[0] == x.shape[dim] else x.narrow(dim, span[0] - first, span[1] - span[0])


def _for_heads(given: Arguments, span: Heads, kv_span: Heads, heads: int) -> Arguments:
    changed: dict[str, Any] = {}
    for name in ("alibi_slopes", "sinks", *DESCALES):
        if (x := getattr(given, name)) is not None:
            changed[name] = _narrow(x, -1, kv_span if name in DESCALES else span)
    if (mask := given.attn_mask) is not None and mask.ndim > 2 and mask.shape[-3] == heads:
        changed["attn_mask"] = _narrow(mask, -3, span)
    return given._replace(**changed)


def _empty(x: Tensor, tokens: int, heads: int, heads_first: bool) -> Tensor:
    """Shaped like x but for these sizes."""
    batch, dim = x.shape[:-3], x.shape[-1]
    return (
        x.new_empty(*batch, heads, tokens, dim).transpose(-3, -2)
        if heads_first
        else x.new_empty(*batch, tokens, heads, dim)
    )


def _each(values: Sequence[Any], count: int) -> list[Sequence[Any]]:
    step = len(values) // count
    return [values[at * step : (at + 1) * step] for at in range(count)]


def _run_trade(
    xs: list[Tensor],
    lengths: list[int],
    totals: list[int],
    runs: list[int],
    ends: list[int],
    to_heads: bool,
    heads_first: bool,
    name: str,
    rank: int,
) -> list[Tensor]:
    group, dim = group_named(name), xs[0].ndim - 3
    arrivals: list[Any] = [
        (spread if to_heads else collect)(
            tokens_first(x, dim), own, [Share([range(total)], range(*pair)) for pair in _each(bounds, len(own))], group
        )
        for x, total, own, bounds in zip(xs, totals, _each(runs, len(xs)), _each(ends, len(xs)), strict=True)
    ]
    if to_heads:
        return [laid_out(arrive(), dim) for arrive in arrivals]
    results = _traced_trade(xs, lengths, totals, runs, ends, to_heads, heads_first, name, rank)
    for arrive, result in zip(arrivals, results, strict=True):
        arrive(tokens_first(result, dim))
    return results


def _traced_trade(
    xs: list[Tensor],
    lengths: list[int],
    totals: list[int],
    runs: list[int],
    ends: list[int],
    to_heads: bool,
    heads_first: bool,
    name: str,
    rank: int,
) -> list[Tensor]:
    results, dim = [], xs[0].ndim - 3
    for x, length, total, bounds in zip(xs, lengths, totals, _each(ends, len(xs)), strict=True):
        if to_heads:
            heads = bounds[2 * rank + 1] - bounds[2 * rank]
            results.append(laid_out(x.new_empty(total, x.shape[0] if dim else 1, heads, x.shape[-1]), dim))
        else:
            results.append(_empty(x, length, bounds[-1], heads_first))
    return results


class _Trade(Formula):
    @staticmethod
    def forward(
        ctx: Any, sizes: Any, to_heads: bool, heads_first: bool, name: str, rank: int, *xs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.sizes, ctx.to_heads, ctx.place = sizes, to_heads, (name, rank)
        with recording():
            results = _trade(xs, *sizes, to_heads, heads_first, name, rank)
        ctx.mark_non_differentiable(*[y for x, y in zip(xs, results, strict=True) if not x.requires_grad])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = [at for at, need in enumerate(ctx.needs_input_grad[5:]) if need]
        sizes = [[n for at in needed for n in _each(values, len(grads))[at]] for values in ctx.sizes]
        found = _trade([grads[at] for at in needed], *sizes, not ctx.to_heads, False, *ctx.place)
        by_input = dict(zip(needed, found, strict=True))
        return None, None, None, None, None, *map(by_input.get, range(len(grads)))


def _with_gradient(xs: list[Tensor], *rest: Any) -> Any:
    if not needs_graph(xs):
        with below_autograd():
            return _trade(xs, *rest)
    return list(_Trade.apply(rest[:4], *rest[4:], *xs))


# Trades runs of tokens for runs of heads, or back, in tensors that are "NHD" or packed. For each tensor in turn,
# `lengths` has this rank's tokens, `totals` those of all, `runs` each rank's, and `ends` each rank's first head and
# the one after its last. `heads_first` orders the memory of what comes back as "HND". The shapes depend on `rank`,
# so it has to be in the graph, which is what the compiler's disk cache goes by.
_trade = inner.opaque(
    "_trade_heads",
    "(Tensor[] xs, SymInt[] lengths, SymInt[] totals, SymInt[] runs, SymInt[] ends, bool to_heads, bool heads_first, "
    "str group, int rank) -> Tensor[]",
    _run_trade,
    _traced_trade,
)
implement("_trade_heads", "Autograd", _with_gradient)
hide_from_dynamo(_Trade.backward)
