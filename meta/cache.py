"""One call on a KV cache, as a hashable description and the tensors that go with it.

Sequence b has `queries` queries and `new` new keys. Its row of the caches, or of the page table, is
`cache_batch_idx[b]`, or else b. Its new keys go to the positions from `cache_seqlens[b]` up to

    end = cache_seqlens[b] + new

and its queries, aligned bottom-right, attend to those from

    begin = min(end, max(cache_leftpad[b], end - queries - left))       the last term only with a left window

up to `end`. Those two ranges are in use. No other slot or page id may affect anything.

A sequence is faulty if its row does not exist, if `cache_seqlens[b]` or `cache_leftpad[b]` is negative, if `end` or
`cache_leftpad[b]` is past the capacity, if a position in use has a page id that is not a page of the caches, or if one
of its queries or new keys turns at a position that the rotary's tables lack. Nothing of a faulty sequence is written,
and the out and lse of all its queries are NaN.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .call import Call
from .rotary import Rotary
from .symbols import cached


class CacheTensors(NamedTuple):
    """In the layouts that the user gave. A step of a traced call has only the caches and new tokens that it uses."""

    q: Tensor
    k_cache: Tensor | None
    v_cache: Tensor | None
    cache_seqlens: Tensor
    k: Tensor | None = None
    v: Tensor | None = None
    page_table: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None
    qv: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class CacheCall(Call):
    """Exact, bottom-right attention whose `k_len` is a sequence's capacity. `dtype` and `layout` are those of q.

    `options` names the optional tensors that were given, and "softcap" and "window_size" if they are in use.
    """

    cache_dtype: torch.dtype
    cache_layout: str  # "HND" or "NHD"
    pages: int  # the caches' first size: a row of a flat cache is one page
    page_size: int
    rows: int  # that a sequence may be given: those of the page table, or else `pages`
    aligned_caches: bool  # their last stride is 1, and their rows are 16-byte aligned
    new_dtype: torch.dtype  # of k and v; the caches' if there are none
    new_layout: str  # `cache_layout`, or "packed"
    new_len: int  # when packed, the total; 0 if there are no new keys
    rotary_dim: int  # 0 if there is no rotary
    rotary_positions: int
    rotary_interleaved: bool
    num_splits: int

    @property
    def softmax_scale(self) -> float:
        channels = self.head_dim + (self.value_dim if "qv" in self.options else 0)
        return channels**-0.5 if self.scale is None else self.scale

    @property
    def queries_advance(self) -> bool:
        """Whether a sequence's queries turn at consecutive positions, and not all at the first."""
        return self.is_causal or "window_size" in self.options


@cached
def query_rotary(call: CacheCall) -> Rotary:
    """What turns the queries. They come out in the output's dtype."""
    sizes = call.batch, call.heads, call.q_len, call.head_dim, call.rotary_dim, call.rotary_positions
    return Rotary(call.device, call.out_dtype, call.layout, *sizes, call.rotary_interleaved, False, call.backend)
