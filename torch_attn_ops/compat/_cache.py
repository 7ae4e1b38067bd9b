"""What the FlashAttention interfaces' calls on a KV cache share."""

from typing import Any

import torch
from torch import Tensor

from .. import ops


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    with_lse: bool,
    num_splits: int = 0,
    **options: Any,
) -> Any:
    """`kvcache`, where one integer may be every sequence's length, and None means that the caches are full."""
    if cache_seqlens is None:
        if options.get("k") is not None:
            raise ValueError("k is given, but cache_seqlens is None; it must say where the new keys go")
        table = options.get("page_table")
        cache_seqlens = _size(k_cache, 1) * (1 if table is None else _size(table, 1))
    if isinstance(cache_seqlens, int | torch.SymInt):
        bounds = options.get("cu_seqlens_q")
        batch = _size(q, 0) if bounds is None else max(_size(bounds, 0) - 1, 0)
        cache_seqlens = q.new_full((batch,), cache_seqlens, dtype=torch.int32)
    elif not isinstance(cache_seqlens, Tensor):
        raise TypeError(f"cache_seqlens is a {type(cache_seqlens).__name__}; it must be a tensor, an int or None")
    op = ops.kvcache_with_lse if with_lse else ops.kvcache
    return op(q, k_cache, v_cache, cache_seqlens, num_splits=max(num_splits, 0), **options)  # there, below 1 chooses


def _size(x: Tensor, dim: int) -> int:
    """0 for a tensor with too few dimensions, which the op then refuses by name."""
    return x.shape[dim] if x.ndim > dim else 0
