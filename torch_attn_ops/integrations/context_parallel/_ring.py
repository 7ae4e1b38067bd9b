"""Ring attention, as one opaque op for each pass. Both take and give runs in rank order, and deal them out inside.

So a call keeps only its own q, k, v and out, and two numbers a row, as the ops do.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...dispatch import check_backward, probe
from ...dispatch.choice import choose
from ...dispatch.precision import is_surely_exact
from ...meta.arguments import Arguments
from ...meta.outputs import Gradients, accumulator
from ...ops.autograd import needs_graph, without_gradient
from ...ops.inner import opaque
from ...ops.library import implement
from ...private.autograd import Formula, below_autograd, recording
from ...private.compiler import hide_from_dynamo
from ...private.handles import group_named
from ._blocks import Blocks, shares_of, window_of
from ._circuit import Circuit, Rows
from ._runs import ARGUMENTS, describe_with
from ._transport import collect, spread, token_dimension, tokens_first


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, group: "dist.ProcessGroup", runs_q: list[int], runs_k: list[int], given: Arguments
) -> Tensor:
    out: Tensor = _forward(q, k, v, group.group_name, runs_q, runs_k, *given)[0]
    return out


class _Ring:
    def __init__(self, inputs: Sequence[Tensor], name: str, runs_q: list[int], runs_k: list[int], values: Any):
        self.group, self.given = group_named(name), Arguments(*values)
        self.dim = token_dimension(self.given)
        self.call, _ = describe_with(inputs, (sum(runs_q), sum(runs_k), sum(runs_k)), values)
        queries, keys = shares_of(self.call, runs_q, runs_k)
        self.sides = {"q": (runs_q, queries), "k": (runs_k, keys)}
        self.circuit = Circuit(Blocks(self.call, self.given), queries, keys, self.group)

        # The largest block stands for all, so that the ranks decide alike: whether a named back end refuses, what
        # "auto" means, and whether the backward repeats the forward, which is a trip round the ring.
        rows, columns = (max([0, *(len(span) for each in side for span in each.spans)]) for side in (queries, keys))
        mask = None if self.given.attn_mask is None else window_of(self.given.attn_mask, (range(rows), range(columns)))
        largest = self.given._replace(is_causal=False, attn_mask=mask)
        self.block, _ = describe_with(inputs, (rows, columns, columns), largest)
        self.precision = choose(self.block).precision

    def may_quantize(self) -> bool:
        if self.given.precision == "auto":
            return not is_surely_exact(self.block, probe(self.block.device))
        return self.precision in ("int8", "int8_fp8")

    def deal(self, sides: str, *tensors: Tensor) -> list[Tensor]:
        """This rank's shares, with their tokens first. `sides` says for each tensor whether it has q's or k's."""
        views = [tokens_first(x, self.dim) for x in tensors]
        if not self.call.is_causal:
            return views
        arrivals = [spread(x, *self.sides[side], self.group) for side, x in zip(sides, views, strict=True)]
        return [arrive() for arrive in arrivals]

    def gather(self, side: str, share: Tensor, target: Tensor) -> None:
        """Write this rank's run."""
        if self.call.is_causal:
            collect(share.to(target.dtype), *self.sides[side], self.group)(tokens_first(target, self.dim))
        else:
            tokens_first(target, self.dim).copy_(share)


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    rows = q.shape[:-1]
    return q.new_empty(*rows, v.shape[-1], dtype=dtype), q.new_empty(*rows, 2, dtype=accumulator(dtype))


def _run_forward(q: Tensor, k: Tensor, v: Tensor, name: str, runs_q: Any, runs_k: Any, *values: Any) -> Any:
    ring = _Ring((q, k, v), name, runs_q, runs_k, values)
    out, sums = _empty_results(q, k, v)
    if ring.call.batch and ring.call.heads:
        q, k, v = ring.deal("qkk", q, k, v)
        rows = ring.circuit.forward(q, k, v, ring.given.sinks, ring.precision)
        ring.gather("q", rows.out, out)
        ring.gather("q", torch.cat(rows[1:], -1), sums)
    else:
        out.zero_()
    return out, sums


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    wanted, given = rest[3], Arguments(*rest[7:])
    inputs: Any = q, k, v, given.attn_mask, given.sinks
    return tuple(x.new_empty(x.shape) if want else q.new_empty(0) for x, want in zip(inputs, wanted, strict=True))


def _run_backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    out, sums, grad_out, wanted, name, runs_q, runs_k, *values = rest
    ring, gradients = _Ring((q, k, v), name, runs_q, runs_k, tuple(values)), _empty_gradients(q, k, v, *rest)
    if not (ring.call.batch and ring.call.heads):
        return tuple(x.zero_() for x in gradients)
    check_backward(ring.block, wanted[3])
    sinks, precision = ring.given.sinks, "fp8" if ring.precision == "fp8" else "exact"
    if ring.may_quantize():  # the probabilities that the backward rebuilds have to sum to 1 over all the blocks
        q, k, v, grad_out = ring.deal("qkkq", q, k, v, grad_out)
        rows = ring.circuit.forward(q, k, v, sinks, precision)
        rows = rows._replace(out=rows.out.to(q.dtype))
    else:
        q, k, v, grad_out, out, sums = ring.deal("qkkqqq", q, k, v, grad_out, out, sums)
        rows = Rows(out, *sums.split(1, -1))
    if any(wanted[:4]):
        *shares, mask, _ = ring.circuit.backward(q, k, v, rows, grad_out, wanted, precision)
        for side, share, gradient in zip("qkk", shares, gradients, strict=False):
            if share is not None:
                ring.gather(side, share, gradient)
        if mask is not None:
            gradients[3].copy_(mask)
    if wanted[4] and sinks is not None:
        gradients[4].copy_(_sinks_gradient(sinks, rows, grad_out))
    return gradients


def _sinks_gradient(sinks: Tensor, rows: Rows, grad_out: Tensor) -> Tensor:
    """A sink is a key with no value, so its dS is -P * delta. What comes back for a row with no key may be NaN."""
    delta = (grad_out.to(rows.lse.dtype) * rows.out).masked_fill_(rows.out == 0, 0).sum(-1, keepdim=True)
    p = (sinks[:, None] - rows.lse).sub_(rows.remainder).exp_()
    return p.mul_(delta).masked_fill_(rows.lse == -torch.inf, 0).sum((0, 1, 3)).neg_()


class _Attention(Formula):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        with recording():
            out, sums = _forward(q, k, v, *rest)
        ctx.rest = [None if isinstance(x, Tensor) else x for x in rest]
        ctx.save_for_backward(q, k, v, out, sums, *[x if isinstance(x, Tensor) else None for x in rest])
        ctx.mark_non_differentiable(sums)
        return out, sums

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, sums, *tensors = ctx.saved_tensors
        rest = [value if x is None else x for x, value in zip(tensors, ctx.rest, strict=True)]
        names = "q", "k", "v", "group", "runs_q", "runs_k", *Arguments._fields
        needed = dict(zip(names, ctx.needs_input_grad, strict=False))
        wanted = [needed.get(name, False) for name in Gradients._fields]
        gradients = Gradients(*_backward(q, k, v, out, sums, grad_out, wanted, *rest))
        return tuple(getattr(gradients, name) if need else None for name, need in needed.items())


def _forward_with_gradient(*args: Any) -> Any:
    if not needs_graph(args):
        with below_autograd():
            return _forward(*args)
    if args[0].dtype == torch.float8_e4m3fn:
        return without_gradient(_forward, args, "ring has no gradient for float8_e4m3fn inputs; give it float tensors")
    return _Attention.apply(*args)


def _backward_without_gradient(*args: Any) -> Any:
    if needs_graph(args):
        return without_gradient(_backward, args, "ring has no double backward")
    with below_autograd():
        return _backward(*args)


_INPUTS = "Tensor q, Tensor k, Tensor v"
_CALL = f"str group, SymInt[] runs_q, SymInt[] runs_k, {ARGUMENTS}"
# `sums` is laid out like `out`, with lse and its remainder for channels.
_forward = opaque("_ring_forward", f"({_INPUTS}, {_CALL}) -> (Tensor out, Tensor sums)", _run_forward, _empty_results)
_backward = opaque(
    "_ring_backward",
    f"({_INPUTS}, Tensor out, Tensor sums, Tensor grad_out, bool[] wanted, {_CALL})"
    " -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_attn_mask, Tensor grad_sinks)",
    _run_backward,
    _empty_gradients,
)
implement("_ring_forward", "Autograd", _forward_with_gradient)
implement("_ring_backward", "Autograd", _backward_without_gradient)
hide_from_dynamo(_Attention.backward)
