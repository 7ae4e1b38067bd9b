"""Products that keep their accuracy whatever the ambient settings are."""

import contextlib
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ...meta.call import Call

# The dtypes whose values survive each reduced mode of an fp32 matmul.
_SURVIVORS = {"tf32": (torch.float16, torch.bfloat16), "bf16": (torch.bfloat16,)}


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def accuracy_of(call: Call) -> torch.dtype:
    """What its products' operands have to keep. Codes times their scales need all of fp32."""
    return call.dtype if call.precision == "exact" else torch.float32


def matmul(a: Tensor, b: Tensor, accuracy: torch.dtype) -> Tensor:
    """a @ b, with operands kept at least as accurate as that dtype.

    Where the user lets fp32 products round further, this one goes through fp64. The setting is the whole process's,
    so turning it off for a moment would change other threads' results.
    """
    if a.dtype == torch.float32 and (a.is_cuda or a.is_cpu):
        mode = (torch.backends.cuda if a.is_cuda else torch.backends.mkldnn).matmul.fp32_precision
        if mode in _SURVIVORS and accuracy not in _SURVIVORS[mode]:
            return (a.double() @ b.double()).float()
    return a @ b


def by_group(tensor: Tensor, kv_heads: int) -> Tensor:
    """(n, H, rows, x) as (n, Hkv, H / Hkv * rows, x): the query heads that share a KV head become one matrix."""
    return tensor.reshape(len(tensor), kv_heads, -1, tensor.shape[-1])


def grouped_matmul(a: Tensor, b: Tensor, accuracy: torch.dtype) -> Tensor:
    """(n, H, rows, x) @ (n, Hkv, x, y), with no copy of b for each query head."""
    return matmul(by_group(a, b.shape[1]), b, accuracy).view(*a.shape[:3], -1)
