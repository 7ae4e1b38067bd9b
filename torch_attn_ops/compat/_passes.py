"""FlashAttention 2's two passes, outside autograd. diffusers imports them, and drives them for context parallelism."""

import torch
from torch import Tensor

from ..ops import inner
from ._flash import Options, common, empty_rows_positive

__all__ = ["_wrapped_flash_attn_backward", "_wrapped_flash_attn_forward"]


@torch.no_grad()
def _wrapped_flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """out, lse and probs as `flash_attn_func` gives them, and the `rng_state` that the backward pass takes."""
    seed = torch.randint(2**62, (1,), device=q.device) if dropout_p else q.new_zeros(1, dtype=torch.int64)
    options = common(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options |= _exact(dropout_p, seed, alibi_slopes)
    out, lse = inner.forward(q, k, v, True, **options)
    probs = torch.ops.attn._probabilities(q, k, v, None, **options) if return_softmax and dropout_p else q.new_empty(0)
    return out, empty_rows_positive(lse), probs, seed


@torch.no_grad()
def _wrapped_flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Write the gradients into dq, dk and dv, and return each row's dout·out, as (batch, heads, tokens).

    `out` and `softmax_lse` may be over more keys than k, as in ring attention. The gradients are then k's share.
    """
    if dropout_p and rng_state is None:
        raise ValueError("rng_state is None; with dropout it must be the one that the forward pass returned")
    options = common(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options |= _exact(dropout_p, rng_state, alibi_slopes) | {"deterministic": deterministic}
    # The op differentiates attention over k alone, so go back through the merge that made `out` of that and the rest.
    own_out, own_lse = inner.forward(q, k, v, True, **options)
    share = torch.where(own_lse == -torch.inf, 0, (own_lse - softmax_lse).exp())
    own_delta, delta = ((dout.to(share.dtype) * x).sum(-1).mT for x in (own_out, out))
    grad_out, grad_lse = (dout * share.mT[..., None]).to(q.dtype), share * (own_delta - delta)
    wanted = [dq is not None, dk is not None, dv is not None, False, False]
    gradients = inner.backward(q, k, v, own_out, own_lse, grad_out, grad_lse, wanted, **options)
    for target, gradient in zip((dq, dk, dv), gradients, strict=False):
        if target is not None:
            target.copy_(gradient)
    return delta


def _exact(dropout_p: float, seed: Tensor | None, alibi_slopes: Tensor | None) -> Options:
    seed = seed if dropout_p else None
    return {"precision": "exact", "dropout_p": dropout_p, "seed": seed, "alibi_slopes": alibi_slopes}
