"""A decoding workload's tensors, the calls that can serve it, and the output that they should give."""

import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import explain
from . import reference
from .contenders import CONTENDERS, Entry, Problem
from .decode_rows import Workload
from .measure import SAMPLED_ROWS

SAMPLED_SEQUENCES = 8
DESCALE = 2**-5  # of an FP8 cache: normal numbers then use most of its range


class Inputs:
    """Seeded normal numbers in the NHD layout. A contender gets caches of its own each time that it asks."""

    def __init__(self, workload: Workload, dtype: torch.dtype, device: torch.device, backend: str) -> None:
        self.workload, self.backend, self.lengths = workload, backend, workload.lengths
        self._generator = torch.Generator(device).manual_seed(0)
        draw = partial(torch.randn, dtype=dtype, device=device, generator=self._generator)
        rows = len(self.lengths), workload.queries, workload.heads
        self.q = draw(*rows, workload.head_dim)
        self.qv = draw(*rows, workload.value_dim) if workload.qv else None
        # k and v hold one sequence after another, each padded to whole pages.
        self._spans = [length + -length % (workload.page_size or 1) for length in self.lengths]
        self._starts = [0, *itertools.accumulate(self._spans)]
        k, v = (draw(self._starts[-1], workload.kv_heads, dim) for dim in (workload.head_dim, workload.value_dim))
        self.k, self.v = (x.div_(DESCALE).to(torch.float8_e4m3fn) if workload.fp8 else x for x in (k, v))
        if workload.appends:
            angles = draw(max(self.lengths), workload.head_dim // 2).float()
            self._tables = angles.cos(), angles.sin()

    @property
    def bytes_in_use(self) -> int:
        return sum(self.lengths) * (self.k[0].nbytes + self.v[0].nbytes)

    def kvcache(self) -> Entry:
        workload, batch = self.workload, len(self.lengths)
        options: dict[str, Any] = {"tensor_layout": "NHD", "is_causal": workload.queries > 1, "backend": self.backend}
        lengths = self.q.new_tensor(self.lengths, dtype=torch.int32)
        caches = [self.k.clone(), self.v.clone()]
        if workload.appends:
            lengths -= 1
            last = lengths.new_tensor(self._starts[:-1]) + lengths
            options |= {"k": self.k[last, None], "v": self.v[last, None], "rotary_interleaved": False}
            options["rotary_cos"], options["rotary_sin"] = self._tables
            for cache in caches:
                cache[last] = torch.nan
        if workload.page_size is None:
            caches = [cache.unflatten(0, (batch, -1)) for cache in caches]
        else:
            order, options["page_table"] = self._shuffle
            caches = [cache.unflatten(0, (-1, workload.page_size))[order] for cache in caches]
        if workload.fp8:
            descale = self.q.new_full((batch, workload.kv_heads), DESCALE, dtype=torch.float32)
            options |= {"k_descale": descale, "v_descale": descale}
        if workload.qv:
            options["qv"] = self.qv
        arguments = self.q, *caches, lengths
        backend = explain(torch.ops.attn.kvcache, *arguments, **options).backend
        return Entry(partial(torch.ops.attn.kvcache, *arguments, **options), backend=backend)

    def plain(self, contender: str, q: Tensor | None = None) -> Entry:
        """An attention that knows nothing of caches, on the keys laid flat."""
        k, v = (x.unflatten(0, (len(self.lengths), -1)).clone() for x in (self.k, self.v))
        return CONTENDERS[contender](Problem(self.q if q is None else q, k, v, self.workload.queries > 1, self.backend))

    def folded(self, contender: str) -> Entry:
        """The same for one query, with the heads that share a KV head passed as queries of that head."""
        entry = self.plain(contender, self.q[:, 0].unflatten(1, (self.workload.kv_heads, -1)).transpose(1, 2))
        return entry._replace(finish=lambda result: entry.finish(result).transpose(1, 2).flatten(1, 2)[:, None])

    def error(self, out: Tensor) -> float:
        """Relative L1 against float64 on some rows of some sequences; infinite if any part of `out` is not finite."""
        sequences, rows, expected = self._sample
        return reference.relative_l1(out[sequences][:, rows], expected) if out.isfinite().all() else torch.inf

    @cached_property
    def _shuffle(self) -> tuple[Tensor, Tensor]:
        """Which page of k and v each page of a cache holds, and the page table that undoes it."""
        counts = [span // (self.workload.page_size or 1) for span in self._spans]
        order = torch.randperm(sum(counts), device=self.q.device, generator=self._generator)
        return order, pad_sequence(list(order.argsort().int().split(counts)), batch_first=True, padding_value=-1)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor, Tensor]:
        sequences = reference.evenly_spaced(len(self.lengths), SAMPLED_SEQUENCES, self.q.device)
        rows = reference.evenly_spaced(self.workload.queries, SAMPLED_ROWS, self.q.device)
        return sequences, rows, torch.stack([self._expected(b, rows) for b in sequences.tolist()])

    def _expected(self, b: int, rows: Tensor) -> Tensor:
        tokens, descale = slice(self._starts[b], self._starts[b] + self.lengths[b]), DESCALE if self.workload.fp8 else 1
        q, k, v = self.q[b].double(), self.k[tokens].double() * descale, self.v[tokens].double() * descale
        if self.workload.appends:
            cos, sin = (table[len(k) - 1] for table in self._tables)
            q, k[-1] = reference.turned(q, cos, sin), reference.turned(k[-1], cos, sin)
        if self.qv is not None:
            q, k = torch.cat([q, self.qv[b]], -1), torch.cat([k, v], -1)
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        return reference.attention(q, k, v, rows=rows, is_causal=True)[0].transpose(0, 1)


def forms(inputs: Inputs, contender: str) -> dict[str, Callable[[], Entry]]:
    """The ways to call a contender, by name. Which one suits cuDNN depends on the shape."""
    if contender == "kvcache":
        return {contender: inputs.kvcache}
    folded = {"cudnn_folded": partial(inputs.folded, contender)} if contender == "sdpa_cudnn" else {}
    return {contender: partial(inputs.plain, contender), **folded}
