"""Tensors as the kernels' structs hold them. The format strings are `struct` codes for the structs of that name."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...meta.call import Call

ROWS = "Q3q"
QUANTIZED = "3Q"  # QuantizedKeys and QuantizedValues alike


def rows(call: Call, tensor: Tensor) -> tuple[int, int, int, int]:
    batch, head, token = call.strides(tensor)
    size = tensor.element_size()
    return tensor.data_ptr(), batch * size, head * size, token * size


def quantized(form: Iterable[Tensor] | None) -> list[int]:
    return [0, 0, 0] if form is None else [tensor.data_ptr() for tensor in form]


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)
