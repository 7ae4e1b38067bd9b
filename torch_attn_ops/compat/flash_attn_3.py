"""FlashAttention 3's `flash_attn_interface`, on `flash`, `fp8` and `kvcache`: NHD, with causal bottom-right."""

from typing import Any

from torch import Tensor

from ._cache import attend_to_cache
from ._flash import Window, common, lengths, version_3

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Exact attention, or for `float8_e4m3fn` inputs FP8 attention, which gives bf16 and has no backward.

    `num_splits`, `pack_gqa` and `sm_margin` have no effect, and `attention_chunk` must be 0.

    Args:
        qv: shaped like the output; adds qv·v to each q·k, and makes the default scale (D + Dv) ** -0.5.
        q_descale: fp32 (batch, kv_heads), for FP8 inputs only, as are `k_descale` and `v_descale`.

    Returns:
        out, or with `return_attn_probs` (out, lse). lse is -inf for a row that sees no key.
    """
    _refuse_chunks(attention_chunk)
    options = common(softmax_scale, causal, window_size, softcap) | {"deterministic": deterministic}
    return version_3((q, k, v), qv, (q_descale, k_descale, v_descale), options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None, max_seqlen_k: int | None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` over packed sequences, or over a padded batch if both `cu_seqlens` are None.

    Only the first `seqused_q` and `seqused_k` tokens of each sequence count. The `max_seqlen` have no effect.
    """
    _refuse_chunks(attention_chunk)
    options = common(softmax_scale, causal, window_size, softcap) | {"deterministic": deterministic}
    options |= lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return version_3((q, k, v), qv, (q_descale, k_descale, v_descale), options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """`torch_attn_ops.kvcache`: write k and v into the caches in place, and attend to those. There is no backward.

    `cache_seqlens` may also be one integer for every sequence, or None if the caches are full. `max_seqlen_q`,
    `scheduler_metadata`, `pack_gqa` and `sm_margin` have no effect, and `attention_chunk` must be 0.

    Returns:
        out, or with `return_softmax_lse` (out, lse). lse is -inf for a row that sees no key.
    """
    _refuse_chunks(attention_chunk)
    return attend_to_cache(
        q, k_cache, v_cache, cache_seqlens, return_softmax_lse, num_splits, k=k, v=v, qv=qv,
        page_table=page_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        rotary_seqlens=rotary_seqlens, rotary_interleaved=rotary_interleaved,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        **common(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip


def _refuse_chunks(attention_chunk: int) -> None:
    if attention_chunk:
        raise NotImplementedError(
            f"attention_chunk is {attention_chunk}; it must be 0. Pass each chunk as a packed sequence instead"
        )
