"""Faults of a Triton that imports, which would otherwise show as a crash in mid-call or as wrong numbers."""

import torch
import triton
import triton.language as tl


@triton.jit
def _square(matrix: tl.tensor, product: tl.tensor, SIZE: tl.constexpr) -> None:
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tile = tl.load(matrix + at)
    tl.store(product + at, tl.dot(tile, tile).to(tl.float8e4nv).to(tl.float32))


def fault(on_cpu: bool) -> str | None:
    if isinstance(_square, triton.JITFunction):
        if on_cpu:
            return "TRITON_INTERPRET was set after Triton's kernels were imported"
        triton.runtime.driver.active.get_current_target()  # builds Triton's driver module, which needs a C compiler
        return None
    matrix = torch.full((16, 16), 2.8125, dtype=torch.bfloat16, device="cpu")
    product = torch.empty_like(matrix, dtype=torch.float32)
    _square[(1,)](matrix, product, 16)
    if not torch.equal(product, (matrix @ matrix).to(torch.float8_e4m3fn).float()):
        return "Triton's interpreter computes bf16 and FP8 wrongly (the test suite repairs it)"
    return None
