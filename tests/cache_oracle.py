"""`rotary` and `kvcache` written straight from their definitions: naive, and independent of the package."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from . import oracle

E4M3 = torch.float8_e4m3fn


def bits(x):
    """A view as integers, which can be indexed in every dtype, and in which NaN equals itself."""
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def token_major(x, layout):
    """A view with the tokens before the heads."""
    return x.transpose(1, 2) if x.ndim == 4 and layout == "HND" else x


def by_sequence(x, cu_seqlens, layout):
    """Each sequence's (tokens, heads, dim) view."""
    if cu_seqlens is None:
        return [token_major(x, layout)[b] for b in range(len(x))]
    return [x[start:stop] for start, stop in pairwise(cu_seqlens.tolist())]


def turned(x, cos, sin, positions, interleaved):
    """(tokens, heads, dim) in float64. A pair of channels is a complex number, which is multiplied by cos + i sin."""
    pair = torch.arange(cos.shape[1], device=x.device)
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    factors = torch.complex(cos.double(), sin.double())
    factors = torch.cat([factors, factors.new_full((1, len(pair)), complex(torch.nan, torch.nan))])
    known = (positions >= 0) & (positions < len(cos))
    x = x.double()
    product = torch.complex(x[..., real], x[..., imaginary]) * factors[positions.where(known, len(cos)), None]
    return x.index_copy(-1, real, product.real).index_copy(-1, imaginary, product.imag)


def rotary(x, cos, sin, *, offsets=None, cu_seqlens=None, interleaved=False, tensor_layout="HND"):
    """In float64, and differentiable."""
    out = x.new_zeros(x.shape, dtype=torch.float64)
    for b, tokens in enumerate(by_sequence(x, cu_seqlens, tensor_layout)):
        positions = torch.arange(len(tokens), device=x.device) + (0 if offsets is None else int(offsets[b]))
        by_sequence(out, cu_seqlens, tensor_layout)[b].copy_(turned(tokens, cos, sin, positions, interleaved))
    return out


class Sequence(NamedTuple):
    index: int
    row: int
    queries: int
    begin: int  # the first position that it attends to
    cached: int  # that of its first new key
    end: int
    first_turn: int
    faulty: bool = False


@dataclass
class CacheOracle:
    """Takes `kvcache`'s arguments, and changes none of them."""

    q: Any
    k_cache: Any
    v_cache: Any
    cache_seqlens: Any
    k: Any = None
    v: Any = None
    page_table: Any = None
    cache_batch_idx: Any = None
    cache_leftpad: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k_new: Any = None
    rotary_cos: Any = None
    rotary_sin: Any = None
    rotary_seqlens: Any = None
    rotary_interleaved: bool = True
    qv: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    is_causal: bool = False
    scale: Any = None
    tensor_layout: str = "HND"
    window_size: Any = None
    softcap: float = 0.0
    alibi_slopes: Any = None
    sinks: Any = None
    num_splits: int = 0

    @cached_property
    def sequences(self):
        batch = len(self.cache_seqlens)
        queries = [len(x) for x in self.of_queries(self.q)]
        new = [0] * batch if self.k is None else [len(x) for x in self.of_new(self.k)]
        cached = self.cache_seqlens.tolist()
        rows = range(batch) if self.cache_batch_idx is None else self.cache_batch_idx.tolist()
        pads = [0] * batch if self.cache_leftpad is None else self.cache_leftpad.tolist()
        turns = cached if self.rotary_seqlens is None else self.rotary_seqlens.tolist()
        left = (self.window_size or (-1, -1))[0]
        found = []
        for b in range(batch):
            end = cached[b] + new[b]
            begin = min(end, pads[b] if left < 0 else max(pads[b], end - queries[b] - left))
            sequence = Sequence(b, rows[b], queries[b], begin, cached[b], end, turns[b])
            found.append(sequence._replace(faulty=self._is_faulty(sequence, pads[b])))
        return found

    def of_queries(self, x):
        return by_sequence(x, self.cu_seqlens_q, self.tensor_layout)

    def of_new(self, x):
        return by_sequence(x, self.cu_seqlens_k_new, self.tensor_layout)

    def slots(self, sequence, start):
        """The indices, into a token-major cache, of the sequence's positions from `start` on."""
        positions = torch.arange(start, sequence.end, device=self.q.device)
        if self.page_table is None:
            return torch.full_like(positions, sequence.row), positions
        return self.page_table[sequence.row, positions // self._page_size].long(), positions % self._page_size

    def new_tokens(self, name):
        """For "k" or "v", and each sequence that stores any: (slots, the tokens as given, unrounded as stored)."""
        given, cache = getattr(self, name), getattr(self, f"{name}_cache")
        for sequence, tokens in zip(self.sequences, [] if given is None else self.of_new(given), strict=False):
            if sequence.faulty or not len(tokens):
                continue
            stored = self._turned(tokens, sequence, advance=True) if name == "k" else tokens.double()
            if cache.dtype == E4M3:
                descale = 1 if given.dtype == E4M3 else self._descale(name, sequence, tokens.shape[1])
                stored = (stored / descale).clamp(-448, 448)
            yield self.slots(sequence, sequence.cached), tokens, stored

    def attention(self, dtype=torch.float64):
        """(out, lse), over caches that already hold the new tokens. Faulty sequences get what rows of none get."""
        heads = token_major(self.q, self.tensor_layout).shape[-2]
        out = self.q.new_zeros((*self.q.shape[:-1], self.v_cache.shape[-1]), dtype=dtype)
        lse = out.new_full((*out.shape[:-1], 1), -torch.inf)
        if self.sinks is not None:
            token_major(lse, self.tensor_layout)[:] = self.sinks[:, None]
        parts = (self.of_queries(x) for x in (self.q, out if self.qv is None else self.qv, out, lse))
        for sequence, q, qv, its_out, its_lse in zip(self.sequences, *parts, strict=True):
            if sequence.faulty or not sequence.queries:
                continue
            q = self._turned(q, sequence, self._queries_advance).to(torch.bfloat16 if q.dtype == E4M3 else q.dtype)
            k, v = (self._read(name, sequence) for name in "kv")
            if self.qv is not None:
                q, k = torch.cat([q.double(), qv.double()], -1), torch.cat([k, v], -1)
            q = q.double() * self._descale("q", sequence, heads)
            slopes = self.alibi_slopes
            result, sums = oracle.attention(
                *(x[None] for x in (q, k, v)),
                dtype=dtype,
                tensor_layout="NHD",
                alibi_slopes=slopes if slopes is None or slopes.ndim == 1 else slopes[sequence.index],
                **{name: getattr(self, name) for name in ("is_causal", "scale", "window_size", "softcap", "sinks")},
            )
            its_out[:], its_lse[..., 0] = result[0], sums[0].T
        return out, token_major(lse, self.tensor_layout)[..., 0].transpose(-1, -2)

    @property
    def _page_size(self):
        return token_major(self.k_cache, self.tensor_layout).shape[1]

    @property
    def _queries_advance(self):
        return self.is_causal or tuple(self.window_size or (-1, -1)) != (-1, -1)

    def _is_faulty(self, sequence, pad):
        rows, width = (len(self.k_cache), 1) if self.page_table is None else self.page_table.shape
        if not 0 <= sequence.row < rows or min(sequence.cached, pad) < 0:
            return True
        if max(sequence.end, pad) > width * self._page_size:
            return True
        pages, _ = self.slots(sequence, min(sequence.begin, sequence.cached))
        if ((pages < 0) | (pages >= len(self.k_cache))).any():
            return True
        queries = sequence.queries if self._queries_advance else min(sequence.queries, 1)
        turns = max(queries, sequence.end - sequence.cached)
        if self.rotary_cos is None or not turns:
            return False
        return not 0 <= sequence.first_turn <= len(self.rotary_cos) - turns

    def _turned(self, x, sequence, advance):
        if self.rotary_cos is None:
            return x.double()
        positions = sequence.first_turn + torch.arange(len(x), device=x.device) * advance
        return turned(x, self.rotary_cos, self.rotary_sin, positions, self.rotary_interleaved)

    def _descale(self, name, sequence, heads):
        descale = getattr(self, f"{name}_descale")
        if descale is None:
            return 1
        return descale[sequence.index].double().repeat_interleave(heads // descale.shape[1])[:, None]

    def _read(self, name, sequence):
        cache = token_major(getattr(self, f"{name}_cache"), self.tensor_layout)
        tokens = bits(cache)[self.slots(sequence, sequence.begin)].view(cache.dtype)
        return tokens.double() * self._descale(name, sequence, cache.shape[2])
