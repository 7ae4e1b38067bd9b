"""Where a sequence lies in its tensors, and which sequence a program works on.

Packed tokens are dealt out in steps, of which sequence b's begin at slot cu_seqlens[b] // step + b. That needs no sum
over the lengths, and leaves at most one idle slot a sequence. The tokens before the first sequence count as sequence
-1, and those after the last as sequence `batch`; neither uses any.

Lengths are clamped as they are read, so that no value reaches outside a tensor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...meta.call import Call


class Lengths(NamedTuple):
    """cu_seqlens and seqused, of the queries or of the keys."""

    edges: Any = None
    used: Any = None


class Span(NamedTuple):
    """A sequence's tokens."""

    batch: tl.tensor  # its index in the tensor's first dimension
    start: tl.tensor
    length: tl.tensor
    room: tl.tensor  # its length with the unused tokens


def tile_slots(call: Call, tokens: int, step: int) -> int:
    """How many programs `tile_in_slot` needs for a head, or if packed for that head of all sequences."""
    return tokens // step + call.batch + 2 if call.layout == "packed" else -(-tokens // step)


@triton.jit
def _clamp(number: tl.tensor, largest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(number, 0), largest)


@triton.jit
def _edge(edges: tl.tensor, sequence: tl.tensor, batch: tl.tensor, total: tl.tensor) -> tl.tensor:
    stored = _clamp(tl.load(edges + _clamp(sequence, batch)), total)
    return tl.where(sequence < 0, 0, tl.where(sequence > batch, total, stored))


@triton.jit
def find_sequence(edges: tl.tensor, slot: tl.tensor, step: tl.tensor, batch: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The last sequence whose steps begin at or before the slot, which is -1 or more."""
    low = tl.full((), -1, tl.int32)
    high = batch
    while low < high:
        middle = low + (high - low + 1) // 2
        has_begun = _edge(edges, middle, batch, total) // step + middle <= slot
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle - 1)
    return low


@triton.jit
def tile_in_slot(
    lengths: Lengths, batch_index: tl.tensor, slot: tl.tensor, step: tl.tensor, batch: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence, and the first token of one of its tiles. That of an idle slot lies past the sequence's room."""
    sequence = batch_index
    if lengths.edges is not None:
        sequence = find_sequence(lengths.edges, slot - 1, step, batch, total)
        slot -= 1 + _edge(lengths.edges, sequence, batch, total) // step + sequence
        slot = tl.minimum(slot, total // step + 1)
    return sequence, slot * step


@triton.jit
def owners(edges: tl.tensor, tokens: tl.tensor, batch: tl.tensor, total: tl.tensor) -> tl.tensor:
    """For each token, the last sequence that begins at or before it."""
    low = tl.full(tokens.shape, -1, tl.int32)
    candidates = batch + 2
    while candidates > 1:
        half = candidates // 2
        low = tl.where(_edge(edges, low + half, batch, total) <= tokens, low + half, low)
        candidates -= half
    return low


@triton.jit
def span_of(lengths: Lengths, sequence: tl.tensor, batch: tl.tensor, total: tl.tensor) -> Span:
    """`total` is the tensor's length."""
    if lengths.edges is None:
        span = Span(sequence, 0, total, total)
    else:
        start = _edge(lengths.edges, sequence, batch, total)
        room = tl.maximum(_edge(lengths.edges, sequence + 1, batch, total) - start, 0)
        span = Span(tl.zeros((), tl.int32), start, tl.where((sequence >= 0) & (sequence < batch), room, 0), room)
    if lengths.used is not None:
        span = Span(
            span.batch, span.start, _clamp(tl.load(lengths.used + nearest(sequence, batch)), span.length), span.room
        )
    return span


@triton.jit
def nearest(sequence: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """A sequence that exists, to index with."""
    return _clamp(sequence, batch - 1)
