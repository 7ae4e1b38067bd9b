"""Faults of a Triton that imports, which would otherwise show as a crash in mid-call or as wrong numbers."""

import os
import shutil
import tempfile

import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver

from . import disk

_SCRATCH_BYTES = 1 << 20  # of the order of a kernel's PTX


@triton.jit
def _square(matrix: tl.tensor, product: tl.tensor, SIZE: tl.constexpr) -> None:
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tile = tl.load(matrix + at)
    tl.store(product + at, tl.dot(tile, tile).to(tl.float8e4nv).to(tl.float32))


def fault(on_cpu: bool) -> str | None:
    """May raise anything that Triton does."""
    if not isinstance(_square, triton.JITFunction):
        return _interpreter_fault()
    return "TRITON_INTERPRET was set after Triton's kernels were imported" if on_cpu else _compiler_fault()


def lack() -> str | None:
    """What a new kernel needs and does not have. A warm cache hides it until one is compiled."""
    try:
        with tempfile.TemporaryFile() as file:
            file.write(os.urandom(_SCRATCH_BYTES))
    except OSError as error:
        return f"Triton does not work: it compiles in the temporary folder, which takes no files: {error}"
    if hasattr(driver, "make_launcher") and not _has_c_compiler():  # Triton 3.6 builds one for each kernel
        return "Triton does not work: it needs a C compiler, and none is at CC or on PATH"
    return None


def _compiler_fault() -> str | None:
    try:
        with disk.guarded():
            target = triton.runtime.driver.active.get_current_target()  # builds Triton's driver module from C
    except Exception:
        if cause := lack():
            return cause
        raise
    triton.compiler.make_backend(target).hash()  # runs ptxas
    return None


def _has_c_compiler() -> bool:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return triton.knobs.build.impl is not None or any(map(shutil.which, names))


def _interpreter_fault() -> str | None:
    matrix = torch.full((16, 16), 2.8125, dtype=torch.bfloat16, device="cpu")
    product = torch.empty_like(matrix, dtype=torch.float32)
    _square[(1,)](matrix, product, 16)
    if not torch.equal(product, (matrix @ matrix).to(torch.float8_e4m3fn).float()):
        return "Triton's interpreter computes bf16 and FP8 wrongly (the test suite repairs it)"
    return None
