"""Tensors as the kernels' structs hold them. The format strings are `struct` codes for the structs of that name."""

from collections.abc import Iterable

import torch
from torch import Tensor

ROWS = "Q3q"
QUANTIZED = "3Q"  # QuantizedKeys and QuantizedValues alike
TOKENS = "2Q2i"

Strides = tuple[int, ...]  # of batch, head and token, in elements


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def rows(tensor: Tensor, strides: Strides) -> tuple[int, int, int, int]:
    size = tensor.element_size()
    return tensor.data_ptr(), strides[0] * size, strides[1] * size, strides[2] * size


def table(tensor: Tensor | None) -> tuple[int, int, int]:
    """A pointer, and the first two strides in elements."""
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0), tensor.stride(1))


def quantized(form: Iterable[Tensor] | None) -> list[int]:
    return [0, 0, 0] if form is None else [tensor.data_ptr() for tensor in form]


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)
