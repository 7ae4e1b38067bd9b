"""What all back ends must read alike in a mask."""

import torch
from torch import Tensor

# An additive key mask at or below this hides its key from the means and scales. It is -10,000 as bf16 holds it.
HIDES = -9_984


def compact(mask: Tensor) -> Tensor:
    """The mask as a 4-D view in which every broadcast dimension has size 1."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return distinct(mask, 4) if 0 in mask.stride() else mask


def distinct(tensor: Tensor, dimensions: int) -> Tensor:
    """Without the repeats that a stride of 0 makes in the leading dimensions."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride()[:dimensions])]


def key_shares(mask: Tensor | None, used: Tensor | None, batch: int, kv_heads: int, keys: int) -> Tensor | None:
    """Each key's weight in K's mean, as fp32 (batch, kv_heads, keys) with a last stride of 1; None without a key mask.

    The keys with a weight above zero are those that count towards the quantized forms' ranges too: a sequence's own,
    less those that the mask hides from every head that shares them, unless that is all of them.
    """
    if mask is None or (mask := compact(mask)).shape[2] != 1:
        return None
    shown = (mask if mask.dtype == torch.bool else mask > HIDES)[:, :, 0].expand(-1, -1, keys)
    if shown.shape[1] > kv_heads:
        shown = shown.unflatten(1, (kv_heads, -1)).any(2)
    own = None if used is None else torch.arange(keys, device=mask.device) < used[:, None, None]
    shown = shown if own is None else shown & own
    shown = shown >= shown.any(2, keepdim=True)
    counted = (shown if own is None else shown & own).float().contiguous()
    return counted.div_(counted.sum(2, keepdim=True).clamp_(min=1)).expand(batch, kv_heads, keys)
