"""Ways to put a mask into the ops' terms. A plan is made once for a model's call, and serves all its layers.

None reads a value back from the device. q, k and v are (B, S, H, D) here, and `attend` has the op's other options.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...meta.symbols import surely

Attend = Callable[..., Tensor]

# A dense mask of this many rows is cheap. Smaller tiles would give packed sequences more empty bounds.
TILE = 512


def reach(left: int, right: int) -> dict[str, Any]:
    """The options that let a query see so many keys on each side; -1 is all of them."""
    is_causal = right == 0
    return {"is_causal": is_causal, "window_size": None if left < 0 and right <= 0 else (left, right)}


class Band:
    """One call over the first `keys` keys, or all. `used` is the same number where only the device knows it."""

    def __init__(
        self, mask: Tensor | None = None, keys: int | None = None, used: Tensor | None = None, **options: Any
    ) -> None:
        self.mask, self.keys, self.used, self.options = mask, keys, used, options

    def run(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        mask = None if self.mask is None else self.mask.to(q.device)
        if bias is not None:
            mask = bias if mask is None else combine(bias, mask)
        if self.keys is not None:
            k, v, mask = k[:, : self.keys], v[:, : self.keys], None if mask is None else mask[..., : self.keys]
        used = None if self.used is None else self.used.to(q.device).expand(q.shape[0])
        return attend(q, k, v, attn_mask=mask, seqused_k=used, **self.options)


def combine(a: Tensor, b: Tensor) -> Tensor:
    """Two masks as one. Each is bool or additive."""
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else combine(b, a)
    return torch.where(b, a, -torch.inf) if b.dtype == torch.bool else a + b


class Step(Band):
    """One query a sequence. `kvcache` takes no mask, so each key is a page, and the table lists the visible ones."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__(mask)
        batch, keys = mask.shape[0], mask.shape[-1]
        shown = mask[:, 0, 0].int()
        seen = shown.cumsum(1, dtype=torch.int32)
        ranks = torch.arange(1, keys + 1, dtype=torch.int32, device=mask.device).expand(batch, keys).contiguous()
        self.visible = torch.searchsorted(seen, ranks, out_int32=True)
        self.lengths = shown.sum(1, dtype=torch.int32)
        self.tables: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}  # with the lengths, by KV heads

    def decode(self, kvcache: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        key = k.shape[2], q.device
        if torch.compiler.is_compiling():  # a compiled checkpoint allows no side effect
            table, lengths = self._table(*key)
        else:
            table, lengths = self.tables.get(key) or self.tables.setdefault(key, self._table(*key))
        return kvcache(q, _as_pages(k), _as_pages(v), lengths, page_table=table)

    def _table(self, heads: int, device: torch.device) -> tuple[Tensor, Tensor]:
        batch, keys = self.visible.shape
        rows = torch.arange(batch, dtype=torch.int32, device=self.visible.device)[:, None]
        return torch.add(self.visible, rows, alpha=heads * keys).to(device), self.lengths.to(device)


def _as_pages(x: Tensor) -> Tensor:
    """(pages, 1, H, D), where page `b * H * S + j` is key j of sequence b. It is a view of a cache in (B, H, S, D)."""
    batch, keys, heads, dim = x.shape
    is_eager = type(x) is Tensor and not torch.compiler.is_compiling()
    if is_eager and batch and x.stride() == (heads * keys * dim, dim, keys * dim, 1):  # the same in one op, not six
        return x.as_strided((((batch - 1) * heads + 1) * keys, 1, heads, dim), (dim, dim, keys * dim, 1))
    rows = x.transpose(1, 2).reshape(-1, dim)
    return rows.unfold(0, (heads - 1) * keys + 1, 1)[:, None, :, ::keys].transpose(2, 3)


class Packed:
    """Sequences that share rows, in a number that only the device knows.

    Bounds for as many sequences as tokens would swamp the kernels with empty work. But few sequences hold the first
    token of a tile, and one packed call takes those. Each of the others lies inside a tile, where a mask is small.
    """

    def __init__(self, sequences: Tensor, **options: Any) -> None:
        batch, length = sequences.shape
        numbers = (sequences + torch.arange(batch, device=sequences.device)[:, None] * length).flatten()
        tiles = _in_tiles(numbers, -1)
        first = tiles[:, 0].contiguous()
        ends = [torch.searchsorted(numbers, first, right=right, out_int32=True) for right in (False, True)]
        # A sequence that spans tiles is listed once and then as empty. What lies between two is run, and not used.
        self.bounds = torch.stack(ends, 1).flatten().cummax(0).values
        inside = (tiles != first[:, None]) & (tiles != first.roll(-1)[:, None])
        self.mask = ((tiles[:, :, None] == tiles[:, None]) & inside[:, :, None])[:, None]
        self.inside, self.options = inside.flatten()[: batch * length, None, None], options

    def run(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tokens, bounds = [x.flatten(0, 1) for x in (q, k, v)], self.bounds.to(q.device)
        long = attend(*tokens, cu_seqlens_q=bounds, cu_seqlens_k=bounds, **self.options)
        short = attend(*[_in_tiles(x, 0) for x in tokens], attn_mask=self.mask.to(q.device), **self.options)
        out = torch.where(self.inside.to(q.device), short.flatten(0, 1)[: long.shape[0]], long)
        return out.view(*q.shape[:3], v.shape[3])


def _in_tiles(x: Tensor, filler: int) -> Tensor:
    if surely(x.shape[0] % TILE == 0):
        return torch.unflatten(x, 0, (-1, TILE))
    count = x.shape[0] // TILE + 2  # with one tile, or no filler, a traced length would be tied to that case
    whole = pad(x, [0, 0] * (x.ndim - 1) + [0, count * TILE - x.shape[0]], value=filler)
    return whole.view(count, TILE, *x.shape[1:])


class Chunks:
    """Causal attention within chunks, each of which is gathered into a row of its own."""

    def __init__(
        self, size: int, origins: Tensor, padding: Tensor, queries: int, q_offset: int | Tensor, kv_offset: int
    ) -> None:
        shown, device = padding[:, 0, 0], origins.device
        start = (q_offset - (q_offset - origins) % size)[:, None]
        positions = start + torch.arange(((queries + size - 2) // size + 1) * size, device=device)
        self.queries = (positions - q_offset).clamp(0, queries - 1)
        self.keys = (positions - kv_offset).clamp(0, shown.shape[1] - 1)
        self.mask = (shown.gather(1, self.keys) & (self.keys == positions - kv_offset)).view(-1, 1, 1, size)
        self.results = torch.arange(queries, device=device) + q_offset - start

    def run(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, size = torch.arange(q.shape[0], device=q.device)[:, None], self.mask.shape[-1]
        chosen = (q, self.queries), (k, self.keys), (v, self.keys)
        chunks = [x[rows, index.to(q.device)].reshape(-1, size, *x.shape[2:]) for x, index in chosen]
        out = attend(*chunks, attn_mask=self.mask.to(q.device), is_causal=True)
        return out.view(q.shape[0], -1, *out.shape[2:])[rows, self.results.to(q.device)]


Plan = Band | Packed | Chunks
