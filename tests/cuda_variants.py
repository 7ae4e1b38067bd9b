"""Calls that stand for variants of the CUDA kernels, and what the compiler must say of those."""

import dataclasses
import re

import torch

from torch_attn_ops import explain, kvcache
from torch_attn_ops.backends.cuda.forward_variants import MaskKind, forward_variant

from .cases import dense_call

E4M3 = {"dtype": torch.float8_e4m3fn}
FP8_CACHE = {"cache_dtype": torch.float8_e4m3fn}
QV = {"options": frozenset({"qv"})}
ALIBI = {"options": frozenset({"alibi_slopes"})}


def call_of(precision, dim, value_dim=None, **changes):
    q = torch.empty(1, 1, 1, dim, dtype=torch.bfloat16)
    return dataclasses.replace(dense_call(q, q, precision), value_dim=value_dim or dim, **changes)


def cache_call_of(dim, value_dim=None, **changes):
    q = torch.empty(1, 1, 1, dim, dtype=torch.bfloat16)
    call = explain(kvcache, q, q, q, torch.zeros(1, dtype=torch.int32)).call
    return dataclasses.replace(call, value_dim=value_dim or dim, **changes)


def forward_on(arch, precision, *dims, mask=None, with_remainder=False, **changes):
    return forward_variant(call_of(precision, *dims, **changes), arch, mask or MaskKind(), with_remainder)


def is_quiet(log):
    """No warning, and no kernel that spills more than 16 bytes."""
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
    return "warning" not in log and len(spills) == log.count("Compiling entry function") and max(spills) <= 16
