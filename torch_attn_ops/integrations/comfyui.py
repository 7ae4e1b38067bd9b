"""A ComfyUI node that runs a model's attention on these ops. A file in custom_nodes/ imports * from this module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._route import attend

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_PRECISIONS = {"sage": ("auto", "int8", "int8_fp8", "exact"), "flash": ("auto", "exact"), "fp8": ("auto",)}
# These tell ComfyUI's wrapper which function to call, and say nothing about the attention itself.
_ROUTING = ("transformer_options", "preferred_attention", "_inside_attn_wrapper")


class PatchAttention:
    """Saved workflows store this node's key in NODE_CLASS_MAPPINGS, and its inputs' names and order."""

    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs the model's attention with torch-attn-ops. The input model is left as it was."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, tuple[Any, ...]]]:
        op = "sage: quantized, at the precision below. flash: exact. fp8: both products in FP8."
        precision = "For sage. auto takes the fastest for each call, and is exact for short ones."
        return {
            "required": {
                "model": ("MODEL",),
                "op": (list(_PRECISIONS), {"default": "sage", "tooltip": op}),
                "precision": (list(_PRECISIONS["sage"]), {"default": "auto", "tooltip": precision}),
            }
        }

    def patch(self, model: Any, op: str = "sage", precision: str = "auto") -> tuple[Any]:
        if op not in _PRECISIONS:
            raise ValueError(f"op is {op!r}; it must be one of {', '.join(map(repr, _PRECISIONS))}")
        if precision not in _PRECISIONS[op]:
            raise ValueError(f"precision is {precision!r}; {op} takes {', '.join(map(repr, _PRECISIONS[op]))}")
        override = partial(_attention, op, {"precision": precision} if op == "sage" else {})
        patched = model.clone()  # it shares the weights, and has its own copy of the options
        patched.model_options.setdefault("transformer_options", {})["optimized_attention_override"] = override
        return (patched,)


def _attention(
    op: str,
    options: dict[str, Any],
    original: Callable[..., Tensor],
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,  # the ops see grouped heads in the shapes
    low_precision_attention: bool = True,
    **others: Any,
) -> Tensor:
    """Inputs are (B, S, H·D), or HND with `skip_reshape`. So is the output, with `skip_output_reshape`."""
    for name in others:
        if name not in _ROUTING:
            raise TypeError(f"the model passes {name!r} to attention, which this node cannot honour; bypass the node")
    if not low_precision_attention or attn_precision == torch.float32:  # exact scores are summed and kept in fp32
        op, options = "flash", {}
    if not skip_reshape:
        q = q.unflatten(2, (heads, -1))
        k = k.flatten(2).unflatten(2, (-1, q.shape[3]))
        v = v.flatten(2).unflatten(2, (k.shape[2], -1))
    if skip_reshape != skip_output_reshape:  # the ops read any strides, and write the layout that they are told
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if k.shape[0] == 1 and v.shape[0] == 1:  # as in SDPA, one context serves a batch
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    if mask is not None and mask.ndim == 3:  # (B, Sq, Sk)
        mask = mask[:, None]
    layout = "HND" if skip_output_reshape else "NHD"
    out = attend(op, q, k, v, attn_mask=mask, scale=scale, tensor_layout=layout, **options)
    return out if skip_output_reshape else out.flatten(2)


NODE_CLASS_MAPPINGS = {"TorchAttnOpsPatchAttention": PatchAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"TorchAttnOpsPatchAttention": "Patch Attention (torch-attn-ops)"}
