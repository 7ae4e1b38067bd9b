"""SGLang's `sgl_kernel.flash_attn`: FlashAttention 3's interface, with attention sinks."""

from typing import Any

from torch import Tensor

from ._cache import attend_to_cache
from ._flash import Window, common, lengths, version_3

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None, max_seqlen_k: int | None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Window = (-1, -1), softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    sm_margin: int = 0, return_softmax_lse: bool = False, sinks: Tensor | None = None, *, ver: int = 3,
) -> Any:  # fmt: skip
    """`compat.flash_attn_3.flash_attn_varlen_func`, with (heads,) `sinks` that join the softmax's denominator.

    It returns out, or with `return_softmax_lse` (out, lse). `ver`, which picks a kernel in SGLang, has no effect.
    """
    options = common(softmax_scale, causal, window_size, softcap) | {"sinks": sinks}
    options |= lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return version_3((q, k, v), qv, (q_descale, k_descale, v_descale), options, return_softmax_lse)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
    sinks: Tensor | None = None, *, ver: int = 3,
) -> Any:  # fmt: skip
    """`compat.flash_attn_3.flash_attn_with_kvcache`, with `sinks` and `ver` as in `flash_attn_varlen_func`."""
    return attend_to_cache(
        q, k_cache, v_cache, cache_seqlens, return_softmax_lse, num_splits, k=k, v=v, qv=qv,
        page_table=page_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        rotary_seqlens=rotary_seqlens, rotary_interleaved=rotary_interleaved,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sinks=sinks,
        **common(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip
