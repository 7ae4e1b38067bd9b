"""The checks of shapes, dtypes, devices and option values that the ops share. Each error names the argument."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import torch

from .call import BACKENDS, SAGE_PRECISIONS
from .overlap import named_tensors
from .symbols import surely

Spec = tuple[Sequence[int], torch.dtype, torch.device]  # all that the checks need of a tensor
Shapes = Mapping[str, Sequence[int]]  # those that a tensor may have, each under its meaning

MAX_HEAD_DIM = 576
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)

FP32 = torch.finfo(torch.float32)  # scale and softcap are applied in it
_CHOICES = {
    "precision": ("auto", *SAGE_PRECISIONS),
    "backend": ("auto", *BACKENDS),
    "tensor_layout": ("HND", "NHD"),
    "align": ("bottom_right", "top_left"),
}
_DIMENSIONS = {
    "HND": ("batch", "heads", "tokens", "dim"),
    "NHD": ("batch", "tokens", "heads", "dim"),
    "packed": ("tokens", "heads", "dim"),
}
DESCALES = ("q_descale", "k_descale", "v_descale")


class Sizes(NamedTuple):
    heads: int
    tokens: int
    dim: int
    batch: int = 1


def check_given(**inputs: torch.Tensor | Sequence[torch.Tensor | None] | None) -> None:
    """The dispatcher lets None pass for a tensor, in a list too."""
    for name, given in inputs.items():
        if given is None:
            raise TypeError(f"{name} is None; it must be a tensor")
        if not isinstance(given, torch.Tensor) and any(x is None for x in given):
            raise TypeError(f"{name} holds None; it must hold only tensors")


def check_strided(arguments: Mapping[str, Any]) -> None:
    """A `Spec` leaves out the layout. Any other has dispatch keys of its own, so a plain call needs no check."""
    for name, x in named_tensors(arguments):
        if x.is_nested or x.layout != torch.strided:
            found = "is a nested tensor" if x.is_nested else f"has layout {x.layout}"
            raise TypeError(f"{name} {found}; it must be an ordinary, strided tensor")


def check_choice(name: str, value: str) -> None:
    if value not in _CHOICES[name]:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, _CHOICES[name]))}")


def check_values(given: Mapping[str, Any]) -> None:
    for name in _CHOICES:
        if (name, given[name]) != ("precision", "fp8"):  # what the fp8 ops pass, and no user can
            check_choice(name, given[name])
    if not 0 <= given["dropout_p"] < 1:
        raise ValueError(f"dropout_p is {given['dropout_p']}; it must be at least 0 and below 1")
    if given["softcap"] != 0 and not FP32.tiny <= given["softcap"] <= FP32.max:
        raise ValueError(f"softcap is {given['softcap']}; it must be finite and positive in fp32, or 0 for none")
    if given["scale"] is not None and not abs(given["scale"]) <= FP32.max:
        raise ValueError(f"scale is {given['scale']}; it must be finite in fp32, or None for head_dim ** -0.5")
    window = given["window_size"]
    is_pair = isinstance(window, Sized) and len(window) == 2
    if window is not None and (not is_pair or any(surely(side < -1) for side in window)):
        raise ValueError(f"window_size is {window}; it must be (left, right), each at least 0, or -1 for unbounded")


def read_window(given: Mapping[str, Any]) -> tuple[tuple[int, int], set[str]]:
    """(left, right), and "window_size" for `Call.options` if either side is bounded."""
    left, right = given["window_size"] or (-1, -1)
    return (left, right), set() if surely(left == -1) and surely(right == -1) else {"window_size"}


def read_sizes(name: str, spec: Spec, layout: str, packed_by: str | None = None) -> Sizes:
    """Those of q, k or v. `packed_by` names the bounds that pack it, or that would."""
    names = _DIMENSIONS[layout]
    if len(spec[0]) != len(names):
        reason = packed_by if layout == "packed" else f"tensor_layout={layout!r}"
        hint = f", unless {packed_by} is given" if packed_by and len(spec[0]) == 3 else ""
        raise ValueError(f"{name} has shape {tuple(spec[0])}; with {reason} it must be ({', '.join(names)}){hint}")
    sizes = Sizes(**dict(zip(names, spec[0], strict=True)))
    if surely(sizes.dim < 1) or surely(sizes.dim > MAX_HEAD_DIM):
        raise ValueError(f"{name} has shape {tuple(spec[0])}; its last size must be from 1 to {MAX_HEAD_DIM}")
    return sizes


def check_sizes(name: str, spec: Spec, layout: str, other: str, **wanted: int) -> None:
    """Raise unless the tensor has these of the other's `Sizes`."""
    sizes = Sizes(**dict(zip(_DIMENSIONS[layout], spec[0], strict=True)))
    for field, size in wanted.items():
        if surely(getattr(sizes, field) != size):
            raise ValueError(f"{_read_as(name, spec, layout)}; its {field} must be {size}, as in {other}")


def check_divides(name: str, spec: Spec, layout: str, kv_heads: int, heads: int) -> None:
    if surely(heads != 0) if surely(kv_heads == 0) else surely(heads % kv_heads != 0):
        raise ValueError(f"{_read_as(name, spec, layout)}; its heads must divide q's {heads}")


def _read_as(name: str, spec: Spec, layout: str) -> str:
    return f"{name} has shape {tuple(spec[0])}, read as ({', '.join(_DIMENSIONS[layout])})"


def term_shapes(batch: int, heads: int) -> dict[str, Shapes]:
    return {"alibi_slopes": {"(heads,)": (heads,), "(batch, heads)": (batch, heads)}, "sinks": {"(heads,)": (heads,)}}


def check_shapes(specs: Mapping[str, Spec], allowed: Mapping[str, Shapes]) -> None:
    """Of those that are given."""
    for name, shapes in allowed.items():
        if name in specs:
            check_shape(name, specs[name], shapes)


def check_shape(name: str, spec: Spec, allowed: Shapes) -> None:
    if all(differ(spec[0], shape) for shape in allowed.values()):
        wanted = ", or ".join(f"{meaning} = {shape}" for meaning, shape in allowed.items())
        raise ValueError(f"{name} has shape {tuple(spec[0])}; it must be {wanted}")


def check_out(out: Spec, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    check_like_q("out", out, dtype, device)
    if differ(out[0], shape):
        raise ValueError(f"out has shape {tuple(out[0])}; it must be {tuple(shape)}: q's shape with v's last size")


def check_together(specs: Mapping[str, Spec], first: str, second: str) -> None:
    for name, other in (first, second), (second, first):
        if other in specs and name not in specs:
            raise ValueError(f"{name} is None; it must be given together with {other}")


def count_sequences(name: str, bounds: Spec) -> int:
    shape = tuple(bounds[0])
    if len(shape) != 1 or surely(shape[0] == 0):
        raise ValueError(f"{name} has shape {shape}; it must be (batch + 1,)")
    return shape[0] - 1


def differ(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) != len(other) or any(surely(a != b) for a, b in zip(shape, other, strict=True))


def check_dtype(name: str, spec: Spec, allowed: tuple[torch.dtype, ...]) -> None:
    if spec[1] not in allowed:
        raise TypeError(f"{name} has dtype {spec[1]}; it must be one of {', '.join(map(str, allowed))}")


def check_any_float(name: str, spec: Spec) -> None:
    """FP8 is one too. FP4 is not, since each of its elements holds two numbers."""
    if not spec[1].is_floating_point or spec[1] == torch.float4_e2m1fn_x2:
        raise TypeError(f"{name} has dtype {spec[1]}; it must have a float dtype of 8 bits or more")


def check_device(name: str, spec: Spec, device: torch.device, owner: str = "q") -> None:
    if spec[2] != device:
        raise ValueError(f"{name} is on {spec[2]}; it must be on {owner}'s device, {device}")


def check_like_q(name: str, spec: Spec, dtype: torch.dtype, device: torch.device) -> None:
    check_device(name, spec, device)  # first, since autocast leaves a tensor on another device in another dtype
    if spec[1] != dtype:
        raise TypeError(f"{name} has dtype {spec[1]}; it must have q's dtype, {dtype}")
