"""The public ops: thin composites, as SDPA is, over the few opaque ops of `inner`."""

from .attention import flash, flash_with_lse, fp8, fp8_with_lse, sage, sage_out, sage_with_lse
from .explanation import explain

__all__ = ["explain", "flash", "flash_with_lse", "fp8", "fp8_with_lse", "sage", "sage_out", "sage_with_lse"]
