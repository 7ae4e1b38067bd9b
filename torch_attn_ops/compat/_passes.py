"""FlashAttention 2's two passes, outside autograd. diffusers imports them, and drives them for context parallelism."""

import torch
from torch import Tensor

from ..dispatch import takes_given_lse
from ..meta.arguments import Arguments, describe
from ..meta.outputs import accumulator
from ..ops import inner
from ..ops.attention import draw_seed
from ._flash import Options, common, empty_rows_positive

__all__ = ["_wrapped_flash_attn_backward", "_wrapped_flash_attn_forward"]


@torch.no_grad()
def _wrapped_flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """out, lse and probs as `flash_attn_func` gives them, and the `rng_state` that the backward pass takes."""
    seed = draw_seed(q) if dropout_p else q.new_zeros(1, dtype=torch.int64)
    options = common(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options |= _exact(dropout_p, seed, alibi_slopes)
    # The op for results that a backward will read, so that both passes have one back end.
    out, lse, *_ = inner.forward_with_remainder(q, k, v, **options)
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
    _check_results(q, v, dout=dout, out=out, softmax_lse=softmax_lse)
    delta = _row_products(dout, out)
    results: tuple[Tensor | None, ...]
    if _takes_any_lse(q, k, v, options):
        lse = softmax_lse.float().masked_fill(softmax_lse == torch.inf, -torch.inf)
        results = out.to(q.dtype), lse, torch.zeros_like(lse), dout.to(q.dtype), None
    else:
        # Differentiate attention over k alone, after going back through the merge that made `out` of that and the rest.
        own_out, own_lse, remainder, _ = inner.forward_with_remainder(q, k, v, **options)
        share = torch.where(own_lse == -torch.inf, 0, (own_lse - softmax_lse).exp())
        grad_out, grad_lse = (dout * share.mT[..., None]).to(q.dtype), share * (_row_products(dout, own_out) - delta)
        results = own_out, own_lse, remainder, grad_out, grad_lse
    wanted = [dq is not None, dk is not None, dv is not None, False, False]
    gradients = inner.backward_with_remainder(q, k, v, *results, wanted, **options)
    for target, gradient in zip((dq, dk, dv), gradients, strict=False):
        if target is not None:
            target.copy_(gradient)
    return delta


def _check_results(q: Tensor, v: Tensor, **results: Tensor) -> None:
    """The kernels trust these to be as a forward made them."""
    batch, tokens, heads, _ = q.shape
    for name, x in results.items():
        shape = (batch, heads, tokens) if name == "softmax_lse" else (batch, tokens, heads, v.shape[-1])
        if x.shape != shape or x.device != q.device:
            raise ValueError(f"{name} has shape {tuple(x.shape)} on {x.device}; it must have {shape} on {q.device}")


def _row_products(dout: Tensor, out: Tensor) -> Tensor:
    return (dout.to(accumulator(dout.dtype)) * out).sum(-1).mT


def _takes_any_lse(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    if torch.compiler.is_compiling():  # a traced call does not know its back end yet
        return False
    # Not the shared description: the dispatcher has not converted these values, and no call may inherit 1 for 1.0.
    call, _ = describe(q, k, v, Arguments(**options), traced=True)
    return takes_given_lse(call, mask_gradient=False)


def _exact(dropout_p: float, seed: Tensor | None, alibi_slopes: Tensor | None) -> Options:
    seed = seed if dropout_p else None
    return {"precision": "exact", "dropout_p": dropout_p, "seed": seed, "alibi_slopes": alibi_slopes}
