"""Which tokens each rank of a ring takes, and the calls that cover one span of queries with one of keys."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.arguments import Arguments
from ...meta.call import Call
from ._transport import Share, spans_of


class Block(NamedTuple):
    """One call of an inner op."""

    rows: slice  # of this rank's queries
    keys: slice  # of the keys that it holds just now
    window: tuple[range, range]  # the same two, in the whole sequence
    arguments: Arguments
    left_out: Tensor | None = None  # (batch, 1, rows): those whose results belong to another block


def shares_of(call: Call, runs_q: Sequence[int], runs_k: Sequence[int]) -> tuple[list[Share], list[Share]]:
    """Those of the queries and those of the keys.

    Along the causal diagonal each row sees one key more than the last, so that stretch is cut in two spans a rank, and
    a rank takes one from each end. Before and after it all rows cost the same. The keys are cut alike, which gives
    every rank the same work in every step, and puts the diagonal only through the corners of square blocks.
    """
    if not call.is_causal:
        return [Share([span]) for span in spans_of(runs_q)], [Share([span]) for span in spans_of(runs_k)]
    ranks, first_q, first_k = len(runs_q), max(0, -call.diagonal), max(0, call.diagonal)
    length = min(call.q_len - first_q, call.k_len - first_k)

    def cut(start: int, stop: int, count: int) -> list[range]:
        return spans_of([(stop - start + at) // count for at in range(count)], start)

    def deal(first: int, total: int) -> list[Share]:
        before, along, after = (
            cut(0, first, ranks),
            cut(first, first + length, 2 * ranks),
            cut(first + length, total, ranks),
        )
        dealt = ((before[at], along[at], along[-1 - at], after[at]) for at in range(ranks))
        return [Share([span for span in spans if span]) for spans in dealt]

    return deal(first_q, call.q_len), deal(first_k, call.k_len)


def window_of(mask: Tensor, window: tuple[range, range]) -> Tensor:
    """The view of a mask, or of its gradient, that broadcasts to a block."""
    for dim, span in zip((-2, -1), window, strict=True):
        if mask.ndim >= -dim and mask.shape[dim] != 1:
            mask = mask.narrow(dim, span.start, len(span))
    return mask


class Blocks:
    """Cuts a call into blocks. Lengths stay on the device, so where they move the diagonal no block can be left out."""

    def __init__(self, call: Call, given: Arguments):
        self.call, self.given = call, given._replace(sinks=None, tensor_layout="NHD")
        self.is_packed = call.layout == "packed"
        is_ragged = self.is_packed or given.seqused_q is not None or given.seqused_k is not None
        is_square = call.q_len == call.k_len and given.seqused_q is given.seqused_k
        is_fixed = (is_square and given.cu_seqlens_q is given.cu_seqlens_k) or (
            not self.is_packed and call.align == "top_left"
        )
        self.has_moving_diagonal = call.is_causal and is_ragged and not is_fixed
        self.extents = None
        if is_ragged:
            self.extents = (
                self._extent(call.q_len, given.cu_seqlens_q, given.seqused_q),
                self._extent(call.k_len, given.cu_seqlens_k, given.seqused_k),
            )

    def _extent(self, total: int, bounds: Tensor | None, used: Tensor | None) -> tuple[Tensor, Tensor]:
        """Where each sequence's tokens in use start and stop."""
        if bounds is None:
            start = torch.zeros(self.call.batch, dtype=torch.int64, device=self.call.device)
            return start, start + (total if used is None else used)
        start, stop = bounds[:-1].long(), bounds[1:].long()
        return start, stop if used is None else stop.minimum(start + used)

    def between(self, queries: Share, keys: Share) -> Iterator[Block]:
        for rows, own_rows in _located(queries):
            for columns, own_keys in _located(keys):
                mask = self.given.attn_mask
                given = self.given._replace(attn_mask=None if mask is None else window_of(mask, (rows, columns)))
                for arguments, left_out in self._calls(rows, columns, given):
                    yield Block(own_rows, own_keys, (rows, columns), arguments, left_out)

    def _calls(self, rows: range, keys: range, given: Arguments) -> Iterator[tuple[Arguments, Tensor | None]]:
        diagonal = self.call.diagonal
        if self.has_moving_diagonal:
            yield from self._around_diagonal(rows, keys, given)
        elif not self.call.is_causal or keys.start <= rows[-1] + diagonal:
            given = given._replace(is_causal=self.call.is_causal and keys[-1] > rows.start + diagonal, align="top_left")
            if self.extents is not None:
                in_rows, in_keys = _clamped(self.extents[0], rows), _clamped(self.extents[1], keys)
                given = self._limited(given, rows, in_rows, keys, in_keys)
            yield given, None

    def _around_diagonal(self, rows: range, keys: range, given: Arguments) -> Iterator[tuple[Arguments, Tensor | None]]:
        """Each sequence's rows up to the one that first sees its last key here, and then those that see all of them."""
        assert self.extents is not None
        end = int(self.call.align == "bottom_right")
        diagonal = self.extents[1][end] - self.extents[0][end]
        (top, bottom), (left, right) = _clamped(self.extents[0], rows), _clamped(self.extents[1], keys)
        last_key = (bottom + diagonal).clamp(left, right)
        last_row = (last_key - diagonal).clamp(top, bottom)
        triangle = given._replace(align="bottom_right")
        yield self._limited(triangle, rows, (top, last_row), keys, (left, last_key)), None

        # A dense call cannot start at a row of its own for each sequence, so it repeats those of the triangle.
        start = last_row if self.is_packed else top
        below = start, torch.where(last_row < bottom, bottom, start)
        rest = self._limited(given._replace(is_causal=False), rows, below, keys, (left, right))
        yield (
            rest,
            None
            if self.is_packed
            else torch.arange(rows.start, rows.stop, device=top.device) < last_row[:, None, None],
        )

    def _limited(
        self, given: Arguments, rows: range, in_rows: Sequence[Tensor], keys: range, in_keys: Sequence[Tensor]
    ) -> Arguments:
        lengths = {}
        for side, span, (start, stop) in ("q", rows, in_rows), ("k", keys, in_keys):
            lengths[f"seqused_{side}"] = stop - start
            if self.is_packed:
                lengths[f"cu_seqlens_{side}"] = torch.cat([start - span.start, start.new_full((1,), len(span))])
        return given._replace(**lengths)  # type: ignore[arg-type]


def _located(share: Share) -> list[tuple[range, slice]]:
    """Each span that has tokens, and where the rank keeps them."""
    places = spans_of([len(span) for span in share.spans])
    return [(span, slice(at.start, at.stop)) for span, at in zip(share.spans, places, strict=True) if span]


def _clamped(extent: Sequence[Tensor], span: range) -> list[Tensor]:
    return [ends.clamp(span.start, span.stop) for ends in extent]
