"""`flash_attn.flash_attn_triton`, on `flash`. Tensors are (batch, tokens, heads, dim), and causal is top-left."""

from torch import Tensor

from .. import ops
from ._flash import unstack

__all__ = ["flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """Exact attention, with `bias`, which broadcasts to (B, H, Sq, Sk), added to the scaled scores."""
    return ops.flash(
        q, k, v, attn_mask=bias, is_causal=causal, scale=softmax_scale, tensor_layout="NHD", align="top_left"
    )


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    """`flash_attn_func`, with k and v in one (batch, tokens, 2, heads, dim) tensor."""
    k, v = unstack("kv", kv)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


def flash_attn_qkvpacked_func(
    qkv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    """`flash_attn_func`, with q, k and v in one (batch, tokens, 3, heads, dim) tensor."""
    q, k, v = unstack("qkv", qkv)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)
