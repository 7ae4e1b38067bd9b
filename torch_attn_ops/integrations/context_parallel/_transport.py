"""Moves tensors between ranks, with collectives that NCCL and gloo both have.

Here a tensor is (tokens, batch, heads, dim), so that what arrives from several ranks joins up with no copy. It travels
as bytes, since neither back end knows every dtype.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...meta.arguments import Arguments

Arrival = Callable[[], Tensor]  # waits for a transfer, which on a GPU only the stream does, and gives its result


class Share(NamedTuple):
    """What a rank works on."""

    spans: Sequence[range]  # of the whole sequence's tokens, ascending
    heads: range | None = None  # all, if None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.spans))


def token_dimension(arguments: Arguments) -> int:
    if arguments.cu_seqlens_q is not None or arguments.cu_seqlens_k is not None:
        return 0
    return 2 if arguments.tensor_layout == "HND" else 1


def tokens_first(x: Tensor, dim: int) -> Tensor:
    """A view of a tensor that has its tokens in `dim`."""
    return x.movedim(dim, 0) if dim else x[:, None]


def laid_out(x: Tensor, dim: int) -> Tensor:
    """The reverse of `tokens_first`."""
    return x.movedim(0, dim) if dim else x.squeeze(1)


def spans_of(lengths: Sequence[int], start: int = 0) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=start))]


def spread(x: Tensor, runs: Sequence[int], shares: Sequence[Share], group: "dist.ProcessGroup") -> Arrival:
    """From this rank's run to its share."""
    pieces = _pieces(x, spans_of(runs)[group.rank()], shares)
    sent = x.new_empty(sum(_sizes(pieces)))
    for place, piece in _places(sent, pieces):
        place.copy_(piece)
    own = shares[group.rank()]
    received = x.new_empty(own.tokens, x.shape[1], x.shape[2] if own.heads is None else len(own.heads), x.shape[3])
    work = _all_to_all(received, _sizes_by_run(received, runs, own), sent, _sizes(pieces), group)

    def arrive() -> Tensor:
        work.wait()
        return received

    return arrive


def collect(x: Tensor, runs: Sequence[int], shares: Sequence[Share], group: "dist.ProcessGroup") -> Callable[..., None]:
    """From this rank's share to its run, which the result writes into the tensor that it is given.

    Where shares overlap they are added up, so this is the gradient of `spread`.
    """
    run, own = spans_of(runs)[group.rank()], shares[group.rank()]
    shape = len(run), x.shape[1], x.shape[2] if shares[-1].heads is None else shares[-1].heads.stop, x.shape[3]
    sizes = _sizes(_pieces(x.new_empty(()).expand(shape), run, shares))
    received = x.new_empty(sum(sizes))
    work = _all_to_all(received, sizes, x.contiguous(), _sizes_by_run(x, runs, own), group)

    def arrive(target: Tensor) -> None:
        work.wait()
        overlaps = len(received) > target.numel()
        sums = torch.zeros_like(target, dtype=torch.promote_types(x.dtype, torch.float32)) if overlaps else target
        for place, piece in _places(received, _pieces(sums, run, shares)):
            (piece.add_ if overlaps else piece.copy_)(place)
        if overlaps:
            target.copy_(sums)

    return arrive


def pass_on(buffer: Tensor, group: "dist.ProcessGroup", spare: Tensor | None = None) -> Arrival:
    """Send a contiguous tensor to the next rank, and receive one like it from the one before, in `spare` if given."""
    rank, size = group.rank(), group.size()
    if size == 1 or not buffer.numel():
        return lambda: buffer
    received = torch.empty_like(buffer) if spare is None else spare
    transfers = [
        dist.P2POp(dist.isend, _bytes(buffer), group=group, group_peer=(rank + 1) % size),
        dist.P2POp(dist.irecv, _bytes(received), group=group, group_peer=(rank - 1) % size),
    ]
    works = dist.batch_isend_irecv(transfers)

    def arrive() -> Tensor:
        while works:
            works.pop().wait()
        transfers.clear()  # which kept `buffer` alive
        return received

    return arrive


def _within(span: range, run: range) -> range:
    start = min(max(span.start, run.start), run.stop)
    return range(start - run.start, max(start, min(span.stop, run.stop)) - run.start)


def _pieces(x: Tensor, run: range, shares: Sequence[Share]) -> list[list[Tensor]]:
    """For each share, the views of this run that belong to it."""
    pieces = []
    for spans, heads in shares:
        rows = x if heads is None else x[:, :, heads.start : heads.stop]
        pieces.append([rows[part.start : part.stop] for span in spans if (part := _within(span, run))])
    return pieces


def _sizes(pieces: Sequence[Sequence[Tensor]]) -> list[int]:
    return [sum(piece.numel() for piece in each) for each in pieces]


def _sizes_by_run(share: Tensor, runs: Sequence[int], own: Share) -> list[int]:
    return [math.prod(share.shape[1:]) * sum(len(_within(span, run)) for span in own.spans) for run in spans_of(runs)]


def _places(buffer: Tensor, pieces: Sequence[Sequence[Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Each piece, after its place in a flat buffer."""
    flat = list(itertools.chain(*pieces))
    spans = spans_of([piece.numel() for piece in flat])
    return [(buffer[at.start : at.stop].view(piece.shape), piece) for at, piece in zip(spans, flat, strict=True)]


def _bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _all_to_all(received: Tensor, incoming: list[int], sent: Tensor, outgoing: list[int], group: Any) -> Any:
    incoming, outgoing = ([count * sent.itemsize for count in counts] for counts in (incoming, outgoing))
    return dist.all_to_all_single(_bytes(received), _bytes(sent), incoming, outgoing, group=group, async_op=True)
