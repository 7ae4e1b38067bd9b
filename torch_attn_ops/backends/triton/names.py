"""What the kernels are called in a profile: attn, the job, triton, and then the precision and the dtype.

Each function gives a `repr` for `triton.jit`. Triton calls it as it compiles, and shows it only the arguments' types.
"""

import re
from collections.abc import Callable
from typing import Any

Namer = Callable[[Any], str]


def _dtype(kernel: Any, argument: str) -> str | None:
    """That of the first tensor in an argument, if it holds any."""
    found = re.search(r"(?:\*|tensordesc<)(\w+)", str(kernel.signature.get(argument)))
    return found and {"fp8e4nv": "e4m3", "i8": "int8"}.get(found[1], found[1])


def _name(job: str, *details: str | None) -> str:
    return "_".join(filter(None, ("attn", job, "triton", *details)))


def named(job: str, *typed: str) -> Namer:
    """The dtype is that of the first of these arguments that holds a tensor."""
    return lambda kernel: _name(job, next(filter(None, (_dtype(kernel, argument) for argument in typed)), None))


def forward_name(kernel: Any) -> str:
    quantized = {"int8": "int8_fp8" if _dtype(kernel, "v") == "e4m3" else "int8", "e4m3": "fp8"}
    return _name("forward", quantized.get(_dtype(kernel, "k") or "", "exact"), _dtype(kernel, "out"))


def backward_name(kernel: Any) -> str:
    job = "" if _dtype(kernel, "first_stream") else "_prepare" if _dtype(kernel, "results") else "_mask"
    return _name(f"backward{job}", "fp8" if _dtype(kernel, "codes") else "exact", _dtype(kernel, "tensors"))


def cache_name(kernel: Any) -> str:
    return _name("decode", "exact", _dtype(kernel, "out"), "cache", _dtype(kernel, "k_cache"))
