"""FlashAttention 2's interface, on `flash`, `kvcache` and `rotary`. Its layout is NHD, and causal is bottom-right."""

from typing import Any

from torch import Tensor

from ._cache import attend_to_cache
from ._flash import Window, common, empty_rows_positive, unstack, version_2
from ._padding import index_first_axis, pad_input, unpad_input
from ._rotary import apply_rotary_emb

__version__ = "2.8.3"  # of the interface; callers choose their arguments by it
__all__ = [
    "__version__",
    "apply_rotary_emb",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "pad_input",
    "unpad_input",
]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Exact attention. The options are those of `torch_attn_ops.flash`; `window_size` may also be a tensor.

    Returns:
        out, or with `return_attn_probs` (out, lse, probs). lse is +inf for a row that sees no key. probs is a debugging
        aid: with dropout the (B, H, Sq, Sk) probabilities, the dropped ones negated, and without it an empty tensor.
    """
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return version_2((q, k, v), tail, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func`, with k and v in one (batch, tokens, 2, heads, dim) tensor."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return version_2((q, *unstack("kv", kv)), tail, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func`, with q, k and v in one (batch, tokens, 3, heads, dim) tensor."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return version_2(unstack("qkv", qkv), tail, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """`flash_attn_func` over packed sequences: q, k and v are (total, heads, dim), and lse is (heads, total).

    `max_seqlen_q` and `max_seqlen_k` are the last two sizes of probs, and have no other effect.

    With `block_table`, k and v are (pages, page_size, kv_heads, dim), and `cu_seqlens_k` gives only the lengths. There
    is then no dropout and no backward.
    """
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return version_2((q, k, v), tail, return_attn_probs, packing=packing, block_table=block_table)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func`, with k and v in one (total, 2, heads, dim) tensor."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return version_2((q, *unstack("kv", kv, packed=True)), tail, return_attn_probs, packing=packing)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func`, with q, k and v in one (total, 3, heads, dim) tensor."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return version_2(unstack("qkv", qkv, packed=True), tail, return_attn_probs, packing=packing)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """`torch_attn_ops.kvcache`: write k and v into the caches in place, and attend to those. There is no backward.

    Args:
        cache_seqlens: (batch,), or one integer for every sequence, or None if the caches are full.
        block_table: (batch, pages a sequence). The caches are then (pages, page_size, kv_heads, dim).

    Returns:
        out, or with `return_softmax_lse` (out, lse). lse is +inf for a row that sees no key.
    """
    result = attend_to_cache(
        q, k_cache, v_cache, cache_seqlens, return_softmax_lse, num_splits, k=k, v=v,
        page_table=block_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
        alibi_slopes=alibi_slopes, **common(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip
    return (result[0], empty_rows_positive(result[1])) if return_softmax_lse else result
