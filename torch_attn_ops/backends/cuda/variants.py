"""The kernels in csrc/, and the compile-time choices that make one variant of each."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import torch

from ... import meta
from ...jit import cache
from ...jit.driver import Kernel, primary
from ...jit.nvrtc import Program
from ...meta.cache import CacheCall
from ...meta.call import Call
from ...meta.device import SHARED_MEMORY, Capabilities
from ...meta.quantized import KEY_BLOCK, stored_width
from ...meta.staging import Staging
from .decode_tiles import decode_tiles
from .tiles import HOPPER, SHARED_BYTES, backward_tiles, resident_blocks

Dtype = Literal["none", "boolean", "int8", "e4m3", "e5m2", "fp16", "bf16", "fp32", "fp64"]
DTYPES: dict[torch.dtype, Dtype] = {
    torch.bool: "boolean",
    torch.int8: "int8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class Variant:
    """Its fields reach the device code as the constants of `struct Config`."""

    file: ClassVar[str]

    @property
    def label(self) -> tuple[str, ...]:
        """What tells this variant's kernels from another's in a profile."""
        return ()

    def suffix(self, arch: int) -> str:
        """What `NAMED` in csrc/ adds to a kernel's job."""
        return "_".join(("", f"sm{arch}", *self.label))

    def program(self, arch: int, target: int | None = None) -> Program:
        """The kernels of the card `arch`, for itself or for a `target` that stands in for it."""
        constants = "".join(
            f"  static constexpr auto {name} = {f'Dtype::{value}' if isinstance(value, str) else str(value).lower()};\n"
            for name, value in dataclasses.asdict(self).items()
        )
        naming = f"#define ARCH {arch}\n#define NAMED(job) job##{self.suffix(arch)}\n"
        source = f'{naming}#include "ptx/types.cuh"\nstruct Config {{\n{constants}}};\n#include "{self.file}"\n'
        return Program(Path(self.file).stem, source, _sources(), f"sm_{target or arch}{'a' if arch == HOPPER else ''}")


@dataclass(frozen=True)
class Probe(Variant):
    file = "probe.cu"


@dataclass(frozen=True)
class Summarize(Variant):
    file = "attention/summarize.cu"

    mask_type: Dtype

    @property
    def label(self) -> tuple[str, ...]:
        return (self.mask_type,)


@dataclass(frozen=True)
class Quantize(Variant):
    file = "quantize/passes.cu"

    dtype: Dtype
    key_width: int  # 0 if there are only values
    value_width: int  # 0 if there are only keys
    stages: int  # tiles that a block keeps in shared memory
    blocks: int  # that a multiprocessor holds
    shares: bool  # a tensor says which keys count
    code_type: Dtype = "int8"  # of the keys
    packed: bool = False
    queries: bool = False  # stand in for the keys
    norm: bool = False
    rotary: bool = False
    interleaved: bool = False
    most_chunks: int = 64  # that a head is tallied in; each of its blocks reads them all

    @property
    def width(self) -> int:
        return max(self.key_width, self.value_width)

    @property
    def shared_bytes(self) -> int:
        return self.stages * _source_bytes(self.width)

    @property
    def label(self) -> tuple[str, ...]:
        keys = ("q" if self.queries else "k", self.code_type) if self.key_width else ()
        return *keys, *(("v", "e4m3") if self.value_width else ()), self.dtype


@dataclass(frozen=True)
class GradientPasses(Variant):
    file = "gradient/passes.cu"

    dtype: Dtype
    fp8: bool
    head_dim: int
    value_dim: int
    width: int
    packed: bool
    softcap: bool
    dropout: bool

    @property
    def label(self) -> tuple[str, ...]:
        return "fp8" if self.fp8 else "exact", self.dtype, *dims_label(self.head_dim, self.value_dim)


@dataclass(frozen=True)
class Backward(GradientPasses):
    file = "sm90/backward/main.cu"

    alibi: bool
    mask_type: Dtype
    # The fields of BackwardTiles.
    queries: int
    stages: int
    key_stages: int
    sum_stages: int
    shared_bytes: int = SHARED_BYTES

    @property
    def slices(self) -> int:
        return -(-self.width // 128)


@dataclass(frozen=True)
class Decode(Variant):
    file = "cache/decode.cu"

    dtype: Dtype  # of the queries and the output
    cache_type: Dtype
    qv: bool
    softcap: bool
    alibi: bool
    head_dim: int
    value_dim: int
    # The fields of DecodeTiles.
    row_warps: int
    slices: int
    stages: int
    blocks: int
    shared_bytes: int

    @property
    def label(self) -> tuple[str, ...]:
        return "exact", self.dtype, *dims_label(self.head_dim, self.value_dim), "cache", self.cache_type


@dataclass(frozen=True)
class Append(Variant):
    file = "cache/append.cu"

    dtype: Dtype  # of the queries
    new_type: Dtype
    cache_type: Dtype
    table_type: Dtype  # of cos and sin; "none" without a rotary
    interleaved: bool

    @property
    def label(self) -> tuple[str, ...]:
        return (self.dtype,)


def dims_label(head_dim: int, value_dim: int) -> tuple[str, ...]:
    return (f"d{head_dim}",) if head_dim == value_dim else (f"d{head_dim}", f"dv{value_dim}")


def bytes_of(dtype: Dtype) -> int:
    return next(known.itemsize for known, name in DTYPES.items() if name == dtype)


def backward_variants(call: Call, mask_type: Dtype) -> tuple[GradientPasses, Backward]:
    fp8, dims = call.precision == "fp8", (stored_width(call.head_dim), stored_width(call.value_dim))
    width, softcap, dropout = 1 << (max(dims) - 1).bit_length(), call.softcap > 0, call.dropout_p > 0
    common = DTYPES[call.dtype], fp8, *dims, width, call.layout == "packed", softcap, dropout
    alibi = "alibi_slopes" in call.options
    tiles = backward_tiles(width, fp8, softcap, crowded=alibi or dropout or mask_type != "none")
    return GradientPasses(*common), Backward(*common, alibi, mask_type, *tiles)


def decode_variant(call: CacheCall, arch: int) -> Decode:
    queries = -(-call.q_len // call.batch) if call.layout == "packed" else call.q_len
    qv, rows = "qv" in call.options, queries * (call.heads // call.kv_heads)
    tiles = decode_tiles(arch, call.head_dim, call.value_dim, call.cache_dtype.itemsize, rows, qv)
    terms = call.softcap > 0, "alibi_slopes" in call.options
    return Decode(DTYPES[call.out_dtype], DTYPES[call.cache_dtype], qv, *terms, call.head_dim, call.value_dim, *tiles)


def quantize_variant(call: Call, arch: int, shares: bool) -> Quantize:
    key_width = 0 if call.dtype == torch.float8_e4m3fn else stored_width(call.head_dim)
    value_width = stored_width(call.value_dim) if call.fp8_values else 0
    sizes = key_width, value_width, *_quantize_tiles(arch, max(key_width, value_width))
    return Quantize(DTYPES[call.dtype], *sizes, shares, code_type(call), call.layout == "packed")


def staging_variant(staging: Staging, arch: int, shares: bool) -> Quantize:
    width = stored_width(staging.dim)
    stages, blocks = _quantize_tiles(arch, width)
    return Quantize(
        DTYPES[staging.dtype],
        key_width=0 if staging.role == "v" else width,
        value_width=width if staging.role == "v" else 0,
        stages=stages,
        blocks=blocks,
        shares=shares,
        queries=staging.role == "q",
        norm=staging.norm_eps is not None,
        rotary=staging.rotary_dim > 0,
        interleaved=staging.rotary_dim > 0 and staging.interleaved,
    )


def _quantize_tiles(arch: int, width: int) -> tuple[int, int]:
    """The stages, and the blocks. Beside its tiles, a block keeps under 24 bytes a channel."""
    most, blocks = {64: (4, 3), 128: (3, 2)}.get(width, (3, 1))
    sizes = {stages: stages * _source_bytes(width) + 24 * width for stages in range(1, most + 1)}
    return max(n for n, size in sizes.items() if resident_blocks(size, SHARED_MEMORY[arch]) >= blocks), blocks


def _source_bytes(width: int) -> int:
    """Of a Source's Tile."""
    return KEY_BLOCK * (2 * width + 16)


def code_type(call: Call) -> Dtype:
    return "e4m3" if call.precision == "fp8" else "int8"


@functools.cache
def load(variant: Variant, name: str, device: Capabilities, threads: int, shared_bytes: int = 0) -> Kernel:
    """One of a variant's kernels, ready to launch on the device."""
    arch = arch_of(device)
    cubin = _cubin(variant, arch, device.real_arch)
    with primary(device.device.index):
        return Kernel(cubin, name + variant.suffix(arch), threads, shared_bytes, may_overlap=arch == HOPPER)


def arch_of(device: Capabilities) -> int:
    """Of a device that the back end has not refused."""
    assert device.arch is not None
    return device.arch


@functools.cache
def _cubin(variant: Variant, arch: int, target: int | None) -> bytes:
    return cache.cubin(variant.program(arch, target))


@functools.cache
def _sources() -> dict[str, str]:
    root = Path(meta.__file__).parents[1] / "csrc"  # beside meta/, whether installed or not
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in root.rglob("*.cu*")}
