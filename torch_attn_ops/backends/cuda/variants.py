"""The kernels in csrc/, and the compile-time choices that make one variant of each."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import torch

from ... import meta
from ...jit import cache
from ...jit.driver import Kernel, context
from ...jit.nvrtc import Program
from ...meta.call import Call
from ...meta.device import Capabilities

Dtype = Literal["fp16", "bf16", "int8", "e4m3"]
DTYPES: dict[torch.dtype, Dtype] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
GROUP_ROWS = 64  # queries that one warpgroup computes


@dataclass(frozen=True)
class Variant:
    """Its fields reach the device code as the constants of `struct Config`."""

    file: ClassVar[str]

    def program(self, arch: int) -> Program:
        constants = "".join(
            f"  static constexpr auto {name} = {f'Dtype::{value}' if isinstance(value, str) else str(value).lower()};\n"
            for name, value in dataclasses.asdict(self).items()
        )
        source = f'#include "ptx/types.cuh"\nstruct Config {{\n{constants}}};\n#include "{self.file}"\n'
        return Program(Path(self.file).stem, source, _sources(), f"sm_{arch}{'a' if arch == 90 else ''}")


@dataclass(frozen=True)
class Probe(Variant):
    file = "probe.cu"


@dataclass(frozen=True)
class Quantize(Variant):
    file = "attention/quantize.cu"

    dtype: Dtype
    head_dim: int
    quantize_values: bool
    most_chunks: int = 16  # that the first pass cuts a head into; every block of the second reads them all


@dataclass(frozen=True)
class Forward(Variant):
    file = "sm90/forward.cu"

    dtype: Dtype
    head_dim: int
    score_type: Dtype  # of Q and K in their product
    value_type: Dtype  # of P and V in theirs
    stages: int  # key and value tiles in shared memory
    query_stages: int
    queries_in_registers: bool
    late_steps: int  # of the product with V that may still run when the next scores start; each holds 4 registers
    groups: int = 3  # computing warpgroups
    flush_tiles: int = 4  # key tiles that the FP8 accumulator adds before it moves to fp32
    shared_bytes: int = 227 * 1024  # one block has a multiprocessor to itself


# (precision, head size): stages, query_stages, queries_in_registers, late_steps
_TILES = {
    ("exact", 64): (4, 2, True, 4),
    ("int8", 64): (4, 2, True, 2),
    ("int8_fp8", 64): (4, 2, True, 4),
    ("exact", 128): (2, 2, False, 0),
    ("int8", 128): (2, 2, False, 1),
    ("int8_fp8", 128): (2, 1, False, 0),
}


def forward_variant(call: Call) -> Forward:
    dtype = DTYPES[call.dtype]
    score_type: Dtype = dtype if call.precision == "exact" else "int8"
    value_type: Dtype = "e4m3" if call.precision == "int8_fp8" else dtype
    return Forward(dtype, call.head_dim, score_type, value_type, *_TILES[call.precision, call.head_dim])


def quantize_variant(call: Call) -> Quantize:
    return Quantize(DTYPES[call.dtype], call.head_dim, quantize_values=call.precision == "int8_fp8")


@functools.cache
def load(variant: Variant, name: str, device: Capabilities, threads: int, shared_bytes: int = 0) -> Kernel:
    """One of a variant's kernels, ready to launch on the device."""
    assert device.arch is not None
    cubin = _cubin(variant, device.arch)
    with context(device.device.index):
        return Kernel(cubin, name, threads, shared_bytes)


@functools.cache
def _cubin(variant: Variant, arch: int) -> bytes:
    return cache.cubin(variant.program(arch))


@functools.cache
def _sources() -> dict[str, str]:
    root = Path(meta.__file__).parents[1] / "csrc"  # beside meta/, whether installed or not
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in root.rglob("*.cu*")}
