"""Cuts a call, dense or packed, into parts: small dense batches of padded sequences."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import is_capturing
from ...meta.quantized import stored_width
from ...meta.sequences import clamped_bounds

_TILE_ROWS = 512  # at most, so that causal and windowed calls skip most of the keys that they hide


def tile_elements(device: torch.device) -> int:
    """How many scores to hold at once: enough to hide a GPU's launches, or few enough for a CPU's cache."""
    return 2**20 if device.type == "cpu" else 2**25


@dataclass(frozen=True)
class Tokens:
    """Where a part's queries, or its keys, lie in tensors of shape (batch, heads, tokens, x)."""

    batch: slice | Tensor  # a tensor of the sequences' numbers where they are not neighbours
    heads: slice
    padded: int
    lengths: Tensor | int  # (n, 1, 1, 1), or `padded` where every sequence has that many
    unused: Tensor | None  # bool (n, 1, padded, 1)
    packed: Tensor | None  # (n * padded,), each token's row in a packed tensor; an unused one's is one past the end

    def read(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """(n, heads, padded, x), with zeros for whatever lies outside a sequence. It may be a view."""
        if self.packed is None:
            found = tensor[self.batch, self.heads]
        else:
            rows = self.packed.clamp(max=tensor.shape[2] - 1)
            found = tensor[0, self.heads][:, rows].unflatten(1, (-1, self.padded)).transpose(0, 1)
        # Contiguous, because products round differently for different strides.
        found = found.to(dtype).contiguous()
        return found if self.unused is None else found.masked_fill(self.unused, 0)

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Store into a tensor that came from `destination`."""
        if self.packed is None:
            tensor[self.batch, self.heads] = values.to(tensor.dtype)
        else:
            tensor[0, self.heads].index_copy_(1, self.packed, values.transpose(0, 1).flatten(1, 2).to(tensor.dtype))


@dataclass(frozen=True)
class Part:
    sequences: Tensor  # (n,), their numbers in the call
    queries: Tokens
    keys: Tokens
    diagonals: tuple[int, int]  # bounds, known to the host, on each sequence's keys minus its queries
    tile_rows: int


class Bucket(NamedTuple):
    """Sequences that are padded to the same lengths."""

    sequences: Tensor
    q_len: int
    k_len: int
    diagonals: tuple[int, int]
    is_whole_batch: bool = False


class Spans(NamedTuple):
    starts: Tensor | None  # None in a dense call
    lengths: Tensor | None  # None where all sequences are whole
    total: int


@contextlib.contextmanager
def destination(call: Call, tensor: Tensor, fill: Tensor | float = 0.0) -> Iterator[Tensor]:
    """What parts write to in place of a (batch, heads, tokens, x) tensor. Tokens that none writes get `fill`."""
    if call.layout == "packed":
        spare_row = tensor.new_empty((*tensor.shape[:2], tensor.shape[2] + 1, tensor.shape[3]))
        yield _filled(spare_row, fill)
        tensor.copy_(spare_row[:, :, :-1])
    else:
        # A dense call's parts write every token, and the tensor may be q, which they have yet to read.
        yield _filled(tensor, fill) if _is_empty(call) else tensor


def _filled(tensor: Tensor, fill: Tensor | float) -> Tensor:
    return tensor.copy_(fill) if isinstance(fill, Tensor) else tensor.fill_(fill)


def _is_empty(call: Call) -> bool:
    return 0 in (call.batch, call.heads, call.q_len, call.k_len)


def parts(call: Call, tensors: Tensors) -> Iterator[Part]:
    if _is_empty(call):
        return
    queries = spans_of(call.q_len, tensors.cu_seqlens_q, tensors.seqused_q)
    keys = spans_of(call.k_len, tensors.cu_seqlens_k, tensors.seqused_k)
    yield from cut(call, _buckets(call, queries, keys), queries, keys)


def cut(call: Call, buckets: Iterable[Bucket], queries: Spans, keys: Spans) -> Iterator[Part]:
    """The buckets, in parts whose scores and operands fit the device's budget."""
    group, budget = call.heads // call.kv_heads, tile_elements(call.device)
    for bucket in buckets:
        rows = max(1, min(bucket.q_len, _TILE_ROWS, budget // (group * bucket.k_len)))
        inputs = (group * bucket.q_len + bucket.k_len) * stored_width(max(call.head_dim, call.value_dim))
        pairs = max(1, budget // max(group * rows * bucket.k_len, inputs))  # of a sequence and a KV head
        for batch, heads in itertools.product(
            slices(len(bucket.sequences), max(1, pairs // call.kv_heads)), slices(call.kv_heads, pairs)
        ):
            sequences, q_heads = bucket.sequences[batch], slice(heads.start * group, heads.stop * group)
            rows_of = batch if bucket.is_whole_batch else sequences
            yield Part(
                sequences,
                _tokens(queries, sequences, rows_of, q_heads, bucket.q_len),
                _tokens(keys, sequences, rows_of, heads, bucket.k_len),
                bucket.diagonals,
                rows,
            )


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def spans_of(total: int, bounds: Tensor | None, used: Tensor | None) -> Spans:
    """Clamped, so that lengths which nobody checked stay inside their tensors."""
    used = None if used is None else used.long().clamp(0, total)
    if bounds is None:
        return Spans(None, used, total)
    bounds = clamped_bounds(bounds, total)
    return Spans(bounds[:-1], bounds.diff() if used is None else bounds.diff().minimum(used), total)


def _tokens(spans: Spans, sequences: Tensor, batch: slice | Tensor, heads: slice, padded: int) -> Tokens:
    if spans.lengths is None:
        return Tokens(batch, heads, padded, padded, None, None)
    lengths, position = spans.lengths[sequences, None], torch.arange(padded, device=sequences.device)
    unused, packed = position >= lengths, None
    if spans.starts is not None:
        packed = (spans.starts[sequences, None] + position).masked_fill(unused, spans.total).flatten()
    return Tokens(batch, heads, padded, lengths[..., None, None], unused[:, None, :, None], packed)


def _buckets(call: Call, queries: Spans, keys: Spans) -> Iterator[Bucket]:
    if call.layout != "packed":
        fewest_queries, fewest_keys = (spans.total if spans.lengths is None else 0 for spans in (queries, keys))
        diagonals = fewest_keys - call.q_len, call.k_len - fewest_queries
        sequences = torch.arange(call.batch, device=call.device)
        return iter([Bucket(sequences, call.q_len, call.k_len, diagonals, is_whole_batch=True)])
    assert queries.lengths is not None
    assert keys.lengths is not None
    return (_by_rank if is_capturing(call.device) else by_length)(call, queries.lengths, keys.lengths)


def by_length(call: Call, q_lengths: Tensor, k_lengths: Tensor) -> Iterator[Bucket]:
    """Read the lengths back, and put together those that are within a factor of two."""
    lengths = torch.stack([q_lengths, k_lengths]).cpu()
    octaves = torch.frexp(lengths.double()).exponent
    labels, has_work = octaves[0] * 64 + octaves[1], (lengths > 0).all(0)
    for label in labels[has_work].unique():
        sequences = (labels == label).nonzero()[:, 0]
        q_len, k_len = lengths[:, sequences]
        diagonals = int((k_len - q_len).min()), int((k_len - q_len).max())
        yield Bucket(sequences.to(call.device), int(q_len.max()), int(k_len.max()), diagonals)


def _by_rank(call: Call, q_lengths: Tensor, k_lengths: Tensor) -> Iterator[Bucket]:
    """With no read-back: the sequence that has the r-th most tokens cannot have more than 1/r of them all."""
    order = (q_lengths + k_lengths).argsort(descending=True, stable=True)
    total = call.q_len + call.k_len
    for power in range(min(call.batch, total).bit_length()):
        rank = 2**power
        q_len, k_len = min(call.q_len, total // rank), min(call.k_len, total // rank)
        yield Bucket(order[rank - 1 : 2 * rank - 1], q_len, k_len, (-q_len, k_len))
