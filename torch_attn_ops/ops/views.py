"""Where the tensors that an op writes lie in memory, whether they are real or traced."""

from typing import Any

import torch
from torch import Tensor

from ..meta.overlap import Footprint
from ..meta.symbols import surely
from ..private.sizes import hint
from ..private.tensors import functional_base, storage_of


def footprint(tensor: Tensor) -> Footprint:
    return Footprint(0, tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride())


def traced_footprint(tensor: Tensor) -> Footprint:
    """Where a tensor lies in its storage, for the example that is being traced. Adds no guard.

    One whose sizes depend on data counts as empty, which leaves its check to the real op.
    """
    numbers: list[Any] = [tensor.storage_offset(), *tensor.shape, *tensor.stride()]
    offset, *rest = numbers = [hint(n) if isinstance(n, torch.SymInt) else n for n in numbers]
    if None in numbers:
        return Footprint(0, 0, tensor.itemsize, (0,), (1,))
    shape, strides = tuple(rest[: tensor.ndim]), tuple(rest[tensor.ndim :])
    return Footprint(storage_of(tensor), offset * tensor.itemsize, tensor.itemsize, shape, strides)


def offset_base(tensor: Tensor) -> Tensor | None:
    """`functional_base`, if that may have a storage offset too. PyTorch then misplaces an op's writes to the view."""
    base = functional_base(tensor)
    return None if base is None or surely(base.storage_offset() == 0) else base
