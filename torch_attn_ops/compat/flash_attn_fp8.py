"""FlashAttention's FP8 training functions, on `fp8`. Arguments and results are as in `compat.flash_attn`."""

from typing import Any

from torch import Tensor

from ._flash import Window, descales_for, unstack, version_2

__all__ = [
    "flash_attn_fp8_func",
    "flash_attn_qkvpacked_fp8_func",
    "flash_attn_varlen_fp8_func",
    "flash_attn_varlen_qkvpacked_fp8_func",
]


def flash_attn_fp8_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
    descale_q: Tensor | None = None, descale_k: Tensor | None = None, descale_v: Tensor | None = None,
    descale_do: Tensor | None = None,
) -> Any:  # fmt: skip
    """`flash_attn_func` with both products in FP8.

    Float inputs are quantized inside, and take no descales. `float8_e4m3fn` inputs may have fp32 (batch, kv_heads)
    descales; they give bf16, and have no backward. `descale_do` must be None.
    """
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    if descale_do is not None:
        raise ValueError("descale_do is given, but the output's gradient is never FP8; it must be None")
    descales = descales_for(q, descale_q=descale_q, descale_k=descale_k, descale_v=descale_v)
    return version_2((q, k, v), tail, return_attn_probs, fp8=descales)


def flash_attn_qkvpacked_fp8_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_qkvpacked_func` with both products in FP8."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return version_2(unstack("qkv", qkv), tail, return_attn_probs, fp8={})


def flash_attn_varlen_fp8_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` with both products in FP8.

    With `block_table` the pages are read as they are stored, float or `float8_e4m3fn`, and nothing is quantized.
    """
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return version_2((q, k, v), tail, return_attn_probs, packing=packing, block_table=block_table, fp8={})


def flash_attn_varlen_qkvpacked_fp8_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_qkvpacked_func` with both products in FP8."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return version_2(unstack("qkv", qkv, packed=True), tail, return_attn_probs, packing=packing, fp8={})
