"""The smallest Triton kernel, for `test_lowering.py`, which has to load without Triton too."""

import triton
import triton.language as tl


@triton.jit
def copy(source, target):
    at = tl.program_id(0)
    tl.store(target + at, tl.load(source + at))
