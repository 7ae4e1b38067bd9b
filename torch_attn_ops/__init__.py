"""Fast exact and quantized attention, as `torch.ops.attn.*` and as functions of the same names."""

from .dispatch import probe
from .lowering import lower_to_triton
from .ops import (
    CHECKPOINT_OPS,
    explain,
    flash,
    flash_with_lse,
    fp8,
    fp8_with_lse,
    kvcache,
    kvcache_with_lse,
    merge,
    quantize_k,
    quantize_q,
    quantize_v,
    rotary,
    sage,
    sage_out,
    sage_staged,
    sage_staged_out,
    sage_with_lse,
)
from .private.compiler import tag_compile_caches as _tag_compile_caches

__version__ = "0.1.0"
__all__ = [
    "CHECKPOINT_OPS",
    "explain",
    "flash",
    "flash_with_lse",
    "fp8",
    "fp8_with_lse",
    "kvcache",
    "kvcache_with_lse",
    "lower_to_triton",
    "merge",
    "probe",
    "quantize_k",
    "quantize_q",
    "quantize_v",
    "rotary",
    "sage",
    "sage_out",
    "sage_staged",
    "sage_staged_out",
    "sage_with_lse",
]

_tag_compile_caches(f"torch_attn_ops-{__version__}")
