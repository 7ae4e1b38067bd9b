"""The rotary embedding, as `flash_attn.layers.rotary` has it."""

import torch
from torch import Tensor

from .. import ops
from ..meta.symbols import surely

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """Turn the first rotary_dim channels of x, which is (batch, tokens, heads, dim), or packed by `cu_seqlens`.

    Args:
        cos: (positions, rotary_dim / 2), as is `sin`.
        inplace: also write the result into x. Autograd is not told, so a gradient must go through the result.
        seqlen_offsets: the first token's position, in every sequence or, as a (batch,) tensor, in each.
        max_seqlen: has no effect.
    """
    offsets = seqlen_offsets if isinstance(seqlen_offsets, Tensor) else None
    if not isinstance(seqlen_offsets, Tensor) and cos.ndim == 2 and cos.shape == sin.shape:
        tokens = x.shape[1] if x.ndim == 4 else 0
        if surely(seqlen_offsets < 0) or surely(seqlen_offsets + tokens > len(cos)):
            raise ValueError(
                f"seqlen_offsets is {seqlen_offsets}; from there on, x's tokens must lie within the {len(cos)} "
                "positions of cos and sin"
            )
        cos, sin = cos[seqlen_offsets:], sin[seqlen_offsets:]
    out = ops.rotary(x, cos, sin, offsets=offsets, cu_seqlens=cu_seqlens, interleaved=interleaved, tensor_layout="NHD")
    if not inplace:
        return out
    if cu_seqlens is not None:  # the op gives zeros for tokens of no sequence, which here must stay
        rows = torch.arange(len(x), device=x.device)[:, None, None]
        out = torch.where((cu_seqlens[0] <= rows) & (rows < cu_seqlens[-1]), out, x)
    if not out.requires_grad:
        return x.copy_(out)
    # FlashAttention's callers pass leaves, and views from unbind and split, whose change autograd would refuse.
    x.data.copy_(out.detach())
    return out


apply_rotary_emb_func = apply_rotary_emb
