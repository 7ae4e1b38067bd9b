"""Calls on a KV cache. Only the choice of how far to pad reads lengths back, and inside a capture that does not."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ...meta.cache import CacheCall, CacheTensors
from ...meta.call import Tensors, heads_first
from ...meta.device import Capabilities, is_capturing
from ...meta.outputs import accumulator
from ...meta.quantized import FP8_MAX
from ...meta.sequences import Sequences, locate
from .arithmetic import without_autocast
from .forward import attend
from .operands import Operands, descaled
from .parts import Bucket, Part, Spans, by_length, cut, spans_of
from .rotary import Places, angles, places, turned

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by itemsize


def use_cache(
    call: CacheCall, device: Capabilities, tensors: CacheTensors, out: Tensor | None, lse: Tensor | None
) -> None:
    sequences, faults = locate(call, tensors)
    faulty = functools.reduce(torch.logical_or, [x.wrong.any(1) if x.wrong.ndim > 1 else x.wrong for x in faults])
    has_slots = 0 not in (call.batch, call.kv_heads, call.rows, call.pages, call.k_len)
    with without_autocast(call.device):
        if has_slots and call.new_len and (tensors.k is not None or tensors.v is not None):
            _append(call, tensors, sequences, faulty)
        if out is None or out.numel() == 0:
            return
        # Rows that no part writes see no key.
        out.zero_()
        if lse is not None:
            lse.fill_(-torch.inf)
            if tensors.sinks is not None:
                lse.copy_(tensors.sinks[:, None])
        if call.batch == 0:
            return
        tokens = places(call.batch, call.q_len, tensors.cu_seqlens_q, call.device)
        if has_slots:
            scoring = Tensors(tensors.q, *_caches(tensors), alibi_slopes=tensors.alibi_slopes, sinks=tensors.sinks)
            attend(call, scoring, _work(call, tensors, sequences, faulty, tokens), out, lse)
        spoiled = (faulty[tokens.sequence] & tokens.owned)[:, None]
        call.heads_first(out).masked_fill_(spoiled[..., None], torch.nan)
        if lse is not None:
            lse.view(-1, call.heads, call.q_len).masked_fill_(spoiled, torch.nan)


def _caches(tensors: CacheTensors) -> tuple[Tensor, Tensor]:
    assert tensors.k_cache is not None
    assert tensors.v_cache is not None
    return tensors.k_cache, tensors.v_cache


def _slots(call: CacheCall, tensors: CacheTensors, row: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """The page and the slot in it of each position. They lie inside the caches, whatever the arguments hold."""
    row, position = row.clamp(0, call.rows - 1), position.clamp(0, call.k_len - 1)
    if tensors.page_table is None:
        return row.expand_as(position), position
    page = tensors.page_table[row, position // call.page_size]
    return page.long().clamp(0, call.pages - 1), position % call.page_size


def _by_slot(call: CacheCall, cache: Tensor) -> Tensor:
    """A (pages, slots, heads, dim) view."""
    return cache if call.cache_layout == "NHD" else cache.transpose(1, 2)


def _rotated(call: CacheCall, tensors: CacheTensors, x: Tensor, positions: Tensor) -> Tensor:
    assert tensors.rotary_cos is not None
    assert tensors.rotary_sin is not None
    dtype = accumulator(call.dtype)
    cos, sin = angles(tensors.rotary_cos, tensors.rotary_sin, positions, dtype)
    return turned(x.to(dtype), cos, sin, call.rotary_interleaved)


def _append(call: CacheCall, tensors: CacheTensors, sequences: Sequences, faulty: Tensor) -> None:
    sequence, offset, owned = places(call.batch, call.new_len, tensors.cu_seqlens_k_new, call.device)
    page, slot = _slots(call, tensors, sequences.row[sequence], sequences.stored[sequence] + offset)
    # A scatter cannot skip a token, so one that is not to be stored repeats the write of one that is. If none is,
    # they all write back what one slot holds.
    wanted = (owned & ~faulty[sequence]).flatten()
    source = torch.where(wanted, torch.arange(len(wanted), device=call.device), wanted.byte().argmax())
    page, slot = page.flatten()[source], slot.flatten()[source]
    for cache, new, descale, positions in (
        (tensors.k_cache, tensors.k, tensors.k_descale, sequences.position[sequence] + offset),
        (tensors.v_cache, tensors.v, tensors.v_descale, None),
    ):
        if cache is None or new is None:
            continue
        divisor = None if descale is None else descale[sequence].transpose(1, 2)[..., None]
        new = _as_stored(call, tensors, heads_first(call.new_layout, new), divisor, positions)
        cache, new = (x.view(_BITS[x.itemsize]) for x in (_by_slot(call, cache), new))
        cache[page, slot] = torch.where(wanted.any(), new.transpose(1, 2).flatten(0, 1)[source], cache[page, slot])


def _as_stored(
    call: CacheCall, tensors: CacheTensors, new: Tensor, descale: Tensor | None, positions: Tensor | None
) -> Tensor:
    """New tokens, heads first, in the caches' dtype. They are turned if they have `positions`."""
    width = 0 if positions is None else call.rotary_dim
    is_converted = new.dtype != call.cache_dtype
    if not (width or is_converted):
        return new
    x = _rotated(call, tensors, new, positions) if width and positions is not None else new.float()
    if is_converted and descale is not None:
        x = x / descale
    stored = (x.clamp(-FP8_MAX, FP8_MAX) if call.cache_dtype == torch.float8_e4m3fn else x).to(call.cache_dtype)
    if not is_converted:
        stored[..., width:] = new[..., width:]
    return stored


def _work(
    call: CacheCall, tensors: CacheTensors, sequences: Sequences, faulty: Tensor, tokens: Places
) -> Iterator[tuple[Part, Operands]]:
    """A part's keys count from its sequences' `begin`: aligned bottom-right, that changes no score."""
    q = call.heads_first(tensors.q)
    if call.rotary_dim:
        positions = sequences.position[tokens.sequence] + (tokens.offset if call.queries_advance else 0)
        q = _rotated(call, tensors, q, positions).to(call.out_dtype)
    lengths = (sequences.end - sequences.begin).masked_fill(faulty, 0)
    queries, keys = spans_of(call.q_len, tensors.cu_seqlens_q, None), Spans(None, lengths, call.k_len)
    for part in cut(call, _buckets(call, sequences.queries, lengths), queries, keys):
        yield part, _operands(call, tensors, sequences, q, part)


def _operands(call: CacheCall, tensors: CacheTensors, sequences: Sequences, q: Tensor, part: Part) -> Operands:
    dtype = accumulator(call.dtype)
    position = sequences.begin[part.sequences, None] + torch.arange(part.keys.padded, device=call.device)
    page, slot = _slots(call, tensors, sequences.row[part.sequences, None], position)

    def gathered(cache: Tensor, descale: Tensor | None) -> Tensor:
        assert part.keys.unused is not None
        found = _by_slot(call, cache)[:, :, part.keys.heads][page, slot].transpose(1, 2).to(dtype).contiguous()
        return descaled(found, part, descale).masked_fill_(part.keys.unused, 0)

    k, v = map(gathered, _caches(tensors), (tensors.k_descale, tensors.v_descale))
    q = part.queries.read(q, dtype)
    if tensors.qv is not None:
        q, k = torch.cat([q, part.queries.read(call.heads_first(tensors.qv), dtype)], -1), torch.cat([k, v], -1)
    return Operands(q, descaled(k, part, tensors.q_descale), v)


def _buckets(call: CacheCall, q_lengths: Tensor, k_lengths: Tensor) -> Iterator[Bucket]:
    """With `num_splits=1` each sequence is alone, since a product's rounding depends on its sizes."""
    if not is_capturing(call.device):
        if call.num_splits != 1:
            yield from by_length(call, q_lengths, k_lengths)
            return
        numbers = torch.arange(call.batch, device=call.device).split(1)
        for number, q_len, k_len in zip(numbers, q_lengths.tolist(), k_lengths.tolist(), strict=True):
            if q_len and k_len:
                yield Bucket(number, q_len, k_len, (k_len - q_len, k_len - q_len))
        return
    # With no read-back: the packed sequence that has the r-th most queries cannot have more than 1/r of them all.
    order, left = q_lengths.argsort(descending=True, stable=True), call.reach[0]
    if call.layout == "packed":
        ranks = [2**power for power in range(min(call.batch, call.q_len).bit_length())]
        groups = [(order[rank - 1 : 2 * rank - 1], call.q_len // rank) for rank in ranks]
    else:
        groups = [(order, call.q_len)]
    for members, q_len in groups:
        k_len = call.k_len if left is None else min(call.k_len, q_len + left)
        for some in members.split(1 if call.num_splits == 1 else len(members)):
            yield Bucket(some, q_len, k_len, (-q_len, k_len))
