"""What `accuracy` measures on: q, k and v from a file that is not trusted, or drawn at random."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import explain, sage
from . import shapes


class Saved(NamedTuple):
    """Its tensors are seen as (batch, heads, tokens, dim)."""

    tensors: tuple[Tensor, ...]
    options: dict[str, Any]
    sage2_error: float | None


def load(path: Path, layout: str, device: torch.device, v_offset: float) -> Saved:
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # its parser raises whatever the first bad byte leads to
            raise ValueError("it is not a whole torch.save file of only tensors and plain values") from error
    if not isinstance(saved, dict):
        raise ValueError(f"it holds a {type(saved).__name__}; it must hold a dict with q, k and v")
    for name in "qkv":
        tensor = saved.get(name)
        if not isinstance(tensor, Tensor):
            raise ValueError(f"it has no tensor named {name}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise ValueError(f"{name} is a sparse, nested or meta tensor; it must be dense and hold data")
        if tensor.dim() != 4 or tensor.numel() == 0:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have four dimensions and not be empty")
    scale, causal, sage2_error = saved.get("scale"), saved.get("causal", False), saved.get("sage2_error")
    if not isinstance(scale, int | float | None):
        raise ValueError(f"scale is {scale!r}; it must be a number")
    if not isinstance(causal, bool):
        raise ValueError(f"causal is {causal!r}; it must be True or False")
    if sage2_error is not None and not (isinstance(sage2_error, int | float) and 1e-12 <= sage2_error <= 1e12):
        raise ValueError(f"sage2_error is {sage2_error!r}; it must be a number from 1e-12 to 1e12")
    tensors = [saved[name].to(device) for name in "qkv"]
    explain(sage, *tensors, tensor_layout=layout, scale=scale, backend="torch")  # for the op's own checks
    for name, tensor in zip("qkv", tensors, strict=True):
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
    if v_offset:
        tensors[2], sage2_error = tensors[2] + v_offset, None  # that error was measured on other values
    heads_first = tuple(tensor if layout == "HND" else tensor.transpose(1, 2) for tensor in tensors)
    return Saved(heads_first, {"scale": scale, "is_causal": causal}, sage2_error)


def draw(shape: shapes.Shape, device: torch.device, v_offset: float) -> Saved:
    q, k, v = (tensor.transpose(1, 2) for tensor in shape.inputs(torch.bfloat16, device))
    return Saved((q, k, v + v_offset), {"is_causal": shape.is_causal}, None)
