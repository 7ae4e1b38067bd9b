"""SageAttention 2's interface, on `sage`, with WanGP's additions. Causal is top-left, as in SDPA.

Every dense function takes these:

- One list `[q, k, v]` in place of the three tensors, with the options by keyword. The list is emptied, and each tensor
  is let go as soon as it has been quantized.
- `attn_mask`, bool (True attends) or additive, broadcastable to (B, H, Sq, Sk) in both layouts.
- `recycle_q=True`, which writes the result into q and has no gradient.
- `return_lse=True`, for (out, lse): the natural log, (B, H, Sq).

`quantization_backend`, `qk_quant_gran`, `pv_accum_dtype`, `smooth_k`, `smooth_v` and `scale_v` have no effect. K's mean
is always removed, and the card decides how sums are taken.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..meta.checks import FLOATS, MAX_HEAD_DIM
from ._sage import Inputs, attend

__version__ = "2.2.0"  # of the interface; callers choose their arguments by it
__all__ = [
    "__version__",
    "sageattn",
    "sageattn_attention_mask_support_reason",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp8_window_cuda",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_supports_attention_mask",
    "sageattn_varlen",
]


def sageattn(
    q: Inputs | None = None, k: Tensor | None = None, v: Tensor | None = None, tensor_layout: str = "HND",
    is_causal: bool = False, sm_scale: float | None = None, return_lse: bool = False,
    *, attn_mask: Tensor | None = None, recycle_q: bool = False, scale_v: bool = False, smooth_k: bool = True,
    smooth_v: bool = False, qk_quant_gran: str = "per_thread", pv_accum_dtype: str = "fp32",
    quantization_backend: str = "triton",
    query: Tensor | None = None, key: Tensor | None = None, value: Tensor | None = None,
    dropout_p: float = 0.0, scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """Attention at the fastest precision for the call.

    It can be assigned over `scaled_dot_product_attention`, whose arguments it takes by keyword or by position, except
    that `is_causal` cannot be a keyword after a positional `dropout_p`. k and v may have fewer heads than q whatever
    `enable_gqa` is.
    """
    if not isinstance(tensor_layout, str):
        # SDPA's order is attn_mask, dropout_p, is_causal. The types tell which of the last two came by position.
        attn_mask, tensor_layout = _either("attn_mask", attn_mask, "tensor_layout", tensor_layout), "HND"
        if not isinstance(is_causal, bool):
            dropout_p, is_causal = _either("dropout_p", dropout_p or None, "a positional dropout_p", is_causal), False
            if isinstance(sm_scale, int):
                is_causal, sm_scale = bool(sm_scale), None
    inputs = _either("q", q, "query", query), _either("k", k, "key", key), _either("v", v, "value", value)
    scale = _either("sm_scale", sm_scale, "scale", scale)
    return attend(
        inputs, "auto", tensor_layout, is_causal, scale, attn_mask, return_lse, recycle_q, dropout_p=dropout_p
    )


def _either(name: str, value: Any, other_name: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise TypeError(f"{name} and {other_name} are both given; here they mean the same, so pass one")
    return other if value is None else value


def sageattn_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    is_causal: bool = False, sm_scale: float | None = None, smooth_k: bool = True,
) -> Tensor:  # fmt: skip
    """`sageattn` over packed sequences: q, k and v are (total, heads, dim). The `max_seqlen` have no effect."""
    return ops.sage(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        is_causal=is_causal,
        scale=sm_scale,
        align="top_left",
    )


def sageattn_qk_int8_pv_fp16_triton(
    q: Inputs, k: Tensor | None = None, v: Tensor | None = None, tensor_layout: str = "HND",
    quantization_backend: str = "triton", is_causal: bool = False, attn_mask: Tensor | None = None,
    sm_scale: float | None = None, smooth_k: bool = True, return_lse: bool = False,
    *, recycle_q: bool = False, scale_v: bool = False,
) -> Any:  # fmt: skip
    """`sage` with `precision="int8"`, on whichever back end serves the call."""
    return attend((q, k, v), "int8", tensor_layout, is_causal, sm_scale, attn_mask, return_lse, recycle_q)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Inputs, k: Tensor | None = None, v: Tensor | None = None, tensor_layout: str = "HND", is_causal: bool = False,
    qk_quant_gran: str = "per_thread", sm_scale: float | None = None, pv_accum_dtype: str = "fp32",
    smooth_k: bool = True, smooth_v: bool = False, return_lse: bool = False,
    *, attn_mask: Tensor | None = None, recycle_q: bool = False, scale_v: bool = False,
) -> Any:  # fmt: skip
    """`sage` with `precision="int8"`, on whichever back end serves the call."""
    return attend((q, k, v), "int8", tensor_layout, is_causal, sm_scale, attn_mask, return_lse, recycle_q)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Inputs, k: Tensor | None = None, v: Tensor | None = None, tensor_layout: str = "HND", is_causal: bool = False,
    qk_quant_gran: str = "per_thread", sm_scale: float | None = None, pv_accum_dtype: str = "fp32",
    smooth_k: bool = True, smooth_v: bool = False, return_lse: bool = False,
    *, attn_mask: Tensor | None = None, recycle_q: bool = False, scale_v: bool = False,
) -> Any:  # fmt: skip
    """`sage` with `precision="int8_fp8"`, on whichever back end serves the call."""
    return attend((q, k, v), "int8_fp8", tensor_layout, is_causal, sm_scale, attn_mask, return_lse, recycle_q)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Inputs, k: Tensor | None = None, v: Tensor | None = None, tensor_layout: str = "HND", is_causal: bool = False,
    qk_quant_gran: str = "per_thread", sm_scale: float | None = None, pv_accum_dtype: str = "fp32",
    smooth_k: bool = True, return_lse: bool = False,
    *, attn_mask: Tensor | None = None, recycle_q: bool = False, scale_v: bool = False,
) -> Any:  # fmt: skip
    """`sageattn_qk_int8_pv_fp8_cuda`, without `smooth_v`. It runs on the same devices."""
    return attend((q, k, v), "int8_fp8", tensor_layout, is_causal, sm_scale, attn_mask, return_lse, recycle_q)


def sageattn_qk_int8_pv_fp8_window_cuda(
    q: Inputs, k: Tensor | None = None, v: Tensor | None = None, tensor_layout: str = "HND", is_causal: bool = False,
    qk_quant_gran: str = "per_thread", sm_scale: float | None = None, pv_accum_dtype: str = "fp32",
    smooth_k: bool = True, smooth_v: bool = False, return_lse: bool = False, window: int = -1,
    *, attn_mask: Tensor | None = None, recycle_q: bool = False, scale_v: bool = False,
) -> Any:  # fmt: skip
    """`sageattn_qk_int8_pv_fp8_cuda`, where query i sees the keys from i - window to i + window; all, if it is -1."""
    if window < -1:
        raise ValueError(f"window is {window}; it must be at least 0, or -1 for none")
    options = tensor_layout, is_causal, sm_scale, attn_mask, return_lse, recycle_q
    return attend((q, k, v), "int8_fp8", *options, window_size=(window, window))


def sageattn_attention_mask_support_reason(
    qkv_list: Sequence[Tensor] | None = None,
    attn_mask: Tensor | None = None,
    device: torch.device | str | None = None,
    tensor_layout: str = "NHD",
) -> str | None:
    """Why `sageattn` cannot take a mask like this with tensors like these, or None if it can. Every device can.

    WanGP asks before it has cast k and v, expanded their batch or put the mask's heads before its queries. So this
    looks only at what stays: q's dtype, the head sizes, and the mask's dtype, device and keys.
    """
    if tensor_layout not in ("HND", "NHD"):
        return f"tensor_layout is {tensor_layout!r}; it must be 'HND' or 'NHD'"
    if attn_mask is not None and (attn_mask.ndim > 4 or attn_mask.dtype not in (torch.bool, *FLOATS)):
        return f"attn_mask is {attn_mask.ndim}-D {attn_mask.dtype}; it must be bool or float, and at most 4-D"
    if not qkv_list:
        return None
    if len(qkv_list) != 3:
        return f"qkv_list has {len(qkv_list)} tensors; it must be [q, k, v]"
    q, k, _ = qkv_list
    for name, x in zip("qkv", qkv_list, strict=True):
        if x.dtype not in FLOATS or x.ndim != 4 or not 1 <= x.shape[3] <= MAX_HEAD_DIM:
            wanted = f"a 4-D float tensor of 16 bits or more, with a head size from 1 to {MAX_HEAD_DIM}"
            return f"{name} is {x.dtype} of shape {tuple(x.shape)}; it must be {wanted}"
    if attn_mask is None:
        return None
    if attn_mask.device != q.device:
        return f"attn_mask is on {attn_mask.device}; it must be on q's device, {q.device}"
    keys = k.shape[tensor_layout.index("N") + 1]
    if attn_mask.ndim and attn_mask.shape[-1] not in (1, keys):
        return f"attn_mask has shape {tuple(attn_mask.shape)}; its last size must be 1, or the {keys} keys"
    return None


def sageattn_supports_attention_mask(
    device: torch.device | str | None = None,
    qkv_list: Sequence[Tensor] | None = None,
    attn_mask: Tensor | None = None,
    tensor_layout: str = "NHD",
) -> bool:
    """Whether `sageattn_attention_mask_support_reason` finds none."""
    return sageattn_attention_mask_support_reason(qkv_list, attn_mask, device, tensor_layout) is None
