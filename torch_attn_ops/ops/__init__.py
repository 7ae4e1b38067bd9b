"""The public ops: thin composites, as SDPA is, over the few opaque ops of `inner`."""

from . import flops as flops  # registers the formulas
from . import probabilities as probabilities  # registers a private op, which stored programs may hold
from . import sharding as sharding  # registers the rules for DTensor
from .attention import flash, flash_with_lse, fp8, fp8_with_lse, sage, sage_out, sage_with_lse
from .cache import kvcache, kvcache_with_lse
from .explanation import explain
from .inner import CHECKPOINT_OPS
from .merging import merge
from .rotary import rotary
from .staging import quantize_k, quantize_q, quantize_v, sage_staged, sage_staged_out

__all__ = [
    "CHECKPOINT_OPS",
    "explain",
    "flash",
    "flash_with_lse",
    "fp8",
    "fp8_with_lse",
    "kvcache",
    "kvcache_with_lse",
    "merge",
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
