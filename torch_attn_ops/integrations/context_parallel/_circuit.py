"""The passes round the ring, on tensors that are (tokens, batch, heads, dim) and hold this rank's shares.

lse and its remainder are laid out so too, with a last size of 1. They are merged apart, as `meta.backward` needs them:
beside a score of finfo.min, lse alone would lose how many keys each block had.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...dispatch import takes_given_lse
from ...meta.arguments import describe
from ...meta.outputs import Gradients, accumulator
from ...ops import inner
from ._blocks import Block, Blocks, window_of
from ._transport import Arrival, Share, laid_out, pass_on, tokens_first


class Rows(NamedTuple):
    out: Tensor
    lse: Tensor
    remainder: Tensor


class Circuit:
    def __init__(self, blocks: Blocks, queries: Sequence[Share], keys: Sequence[Share], group: "dist.ProcessGroup"):
        self.blocks, self.queries, self.keys, self.group = blocks, queries[group.rank()], keys, group
        self.dim = 0 if blocks.is_packed else 1
        self.dtype = accumulator(blocks.call.dtype)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, precision: str) -> Rows:
        """`out` is not rounded yet."""
        sums = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=self.dtype)
        total = q.new_zeros((*q.shape[:3], 1), dtype=self.dtype)
        top = torch.full_like(total, torch.finfo(self.dtype).min)
        if sinks is not None:
            top = top.maximum(logits := sinks[:, None].to(self.dtype))
            total = (logits - top).exp_()
        for blocks, keys, values in self._steps(k, v):
            for block in blocks:
                at = block.rows
                out, lse, remainder = self._attend(block, (q[at], keys[block.keys], values[block.keys]), precision)
                higher = top[at].maximum(lse)
                old, new = (top[at] - higher).exp_(), (lse - higher).add_(remainder).exp_()
                sums[at].mul_(old).addcmul_(out, new)
                total[at].mul_(old).add_(new)
                top[at] = higher
        empty, log = total == 0, total.log()
        lse = top + log
        return Rows(sums.div_(total.masked_fill_(empty, 1)), lse, (top - lse).add_(log).masked_fill_(empty, 0))

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, rows: Rows, grad_out: Tensor, wanted: Sequence[bool], precision: str
    ) -> Gradients:
        """The keys' gradients follow them one step behind, and so come home in the step after the last."""
        wants, given = Gradients(*wanted), self.blocks.given  # type: ignore[arg-type]
        dq = torch.zeros_like(q, dtype=self.dtype) if wants.q else None
        mask = given.attn_mask if wants.attn_mask else None
        dmask = None if mask is None else mask.new_zeros(mask.shape, dtype=self.dtype)
        arrive: Arrival | None = None
        for blocks, keys, values in self._steps(k, v):
            carried = q.new_zeros(self._room(k, v) if wants.k or wants.v else 0, dtype=self.dtype)
            for block in blocks:
                at = block.rows
                inputs = q[at], keys[block.keys], values[block.keys]
                found = self._differentiate(
                    block, inputs, Rows(*[x[at] for x in rows]), grad_out[at], wanted, precision
                )
                if dq is not None:
                    dq[at].add_(tokens_first(found[0], self.dim))
                for side in (0, 1):
                    if wanted[1 + side]:
                        _unpacked(carried, k, v)[side][block.keys].add_(tokens_first(found[1 + side], self.dim))
                if dmask is not None:
                    window_of(dmask, block.window).add_(found[3])
            arrive = pass_on(carried if arrive is None else carried.add_(arrive()), self.group)
        assert arrive is not None
        home = arrive()
        dk, dv = (_unpacked(home, k, v)[side][: len(k)] if wanted[1 + side] else None for side in (0, 1))
        return Gradients(dq, dk, dv, dmask, None)

    def _room(self, k: Tensor, v: Tensor) -> int:
        """Every rank sends as much, so that none sits out a transfer: NCCL needs them all in a group's first."""
        return max(share.tokens for share in self.keys) * (math.prod(k.shape[1:]) + math.prod(v.shape[1:]))

    def _steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[Iterator[Block], Tensor, Tensor]]:
        """Each rank's keys and values in turn, with their blocks. The next are on their way while these are used."""
        rank, size = self.group.rank(), self.group.size()
        held, spare = k.new_empty(self._room(k, v)), None
        for place, x in zip(_unpacked(held, k, v), (k, v), strict=True):
            place[: len(x)] = x
        for step in range(size):
            arrive = pass_on(held, self.group, spare) if step < size - 1 else None
            keys, values = _unpacked(held, k, v)
            yield self.blocks.between(self.queries, self.keys[(rank - step) % size]), keys, values
            if arrive is not None:
                held, spare = arrive(), held

    def _attend(self, block: Block, inputs: Sequence[Tensor], precision: str) -> Rows:
        inputs = [laid_out(x, self.dim) for x in inputs]
        out, lse, remainder, _ = inner.forward_with_remainder(*inputs, *block.arguments._replace(precision=precision))
        if block.left_out is not None:
            lse.masked_fill_(block.left_out, -torch.inf)
        return Rows(tokens_first(out, self.dim), self._by_token(lse), self._by_token(remainder))

    def _differentiate(
        self,
        block: Block,
        inputs: Sequence[Tensor],
        rows: Rows,
        grad_out: Tensor,
        wanted: Sequence[bool],
        precision: str,
    ) -> Sequence[Tensor]:
        q, k, v = (laid_out(x, self.dim) for x in inputs)
        arguments, grad_lse = block.arguments._replace(precision=precision), None
        if not takes_given_lse(describe(q, k, v, arguments)[0], wanted[3]):
            # The chain rule through the merge, with the block as an attention of its own.
            own = self._attend(block, inputs, precision)
            share = (own.lse - rows.lse).add_(own.remainder - rows.remainder).exp_()
            unseen = own.lse == -torch.inf
            grad_out = (grad_out * share).masked_fill_(unseen, 0)
            grad_lse = self._by_head((grad_out * (own.out.to(self.dtype) - rows.out)).sum(-1, keepdim=True))
            rows, grad_out = own, grad_out.to(q.dtype)
        lse, remainder = self._by_head(rows.lse), self._by_head(rows.remainder)
        if block.left_out is not None:
            lse = lse.masked_fill(block.left_out, -torch.inf)
        out, grad_out = laid_out(rows.out, self.dim), laid_out(grad_out, self.dim)
        found: Sequence[Tensor] = inner.backward_with_remainder(
            q, k, v, out, lse, remainder, grad_out, grad_lse, [*wanted[:4], False], *arguments
        )
        return found

    def _by_token(self, x: Tensor) -> Tensor:
        return (x if self.dim else x[None]).permute(2, 0, 1)[..., None]

    def _by_head(self, x: Tensor) -> Tensor:
        x = x[..., 0].permute(1, 2, 0)
        return x if self.dim else x[0]


def _unpacked(buffer: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and the values in a flat buffer, with room for the longest share."""
    widths = [math.prod(x.shape[1:]) for x in (k, v)]
    room = len(buffer) // max(sum(widths), 1)
    keys, values = buffer.split([room * width for width in widths])
    return keys.view(room, *k.shape[1:]), values.view(room, *v.shape[1:])
