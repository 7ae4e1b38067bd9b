"""The checks of the parts that `merge` joins."""

from collections.abc import Sequence

from torch import Tensor

from .arguments import spec_of
from .checks import FLOATS, check_choice, check_dtype, check_given, check_shape, check_strided


def check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str) -> None:
    check_choice("tensor_layout", layout)
    check_given(outs=outs, lses=lses)
    check_strided({"outs": outs, "lses": lses})
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} tensors and lses {len(lses)}; they must have as many, and at least one")
    shape, device = tuple(outs[0].shape), outs[0].device
    rows: dict[str, Sequence[int]]
    if len(shape) == 3:
        rows = {"(heads, tokens) of the packed outs": (shape[1], shape[0])}
    elif len(shape) == 4:
        meaning = f"(batch, heads, tokens) of the {layout} outs"
        rows = {meaning: shape[:3] if layout == "HND" else (shape[0], shape[2], shape[1])}
    else:
        raise ValueError(f"outs[0] has shape {shape}; it must have 4 dimensions, or 3 if it is packed")
    for name, tensors, allowed in ("outs", outs, {"that of outs[0]": shape}), ("lses", lses, rows):
        for at, tensor in enumerate(tensors):
            check_dtype(f"{name}[{at}]", spec_of(tensor), FLOATS)
            check_shape(f"{name}[{at}]", spec_of(tensor), allowed)
            if tensor.device != device:
                raise ValueError(f"{name}[{at}] is on {tensor.device}; it must be on the device of outs[0], {device}")
