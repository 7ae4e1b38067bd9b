"""The work of a busy process: calls of every family, whose results have the same bits each time."""

import gc
import os
import resource
import sys
from functools import partial
from pathlib import Path

import torch

import torch_attn_ops as attn

from .cache_cases import case
from .cases import DIM, random_qkv
from .conftest import HAS_FP8

QUANTIZED = "int8_fp8" if HAS_FP8 else "int8"
LONGEST = 3000


def training_step(q, k, v, backend):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attn.flash(*leaves, is_causal=True, deterministic=True, backend=backend)
    return torch.autograd.grad(out, leaves, out.detach())


def steady_calls(device, backend, seed=0):
    """Those that keep state on the device while they run: counters, flags, tallies, turns and pieces."""
    many_tiles = random_qkv(device, 300, 300, DIM, heads=80, seed=seed)
    few_tiles = random_qkv(device, 100, 9000, DIM, heads=2, seed=seed)
    trained = random_qkv(device, 500, 500, DIM, heads=4, kv_heads=2, seed=seed)
    decoded = case(device, (2000, 0, 37), new=1, page_size=16, seed=seed)
    return {
        "causal": partial(attn.sage_with_lse, *many_tiles, is_causal=True, precision=QUANTIZED, backend=backend),
        "cut": partial(attn.flash_with_lse, *few_tiles, backend=backend),
        "training": partial(training_step, *trained, backend),
        "decoding": partial(attn.kvcache_with_lse, **decoded, backend=backend),
    }


class ChangingCalls:
    """Call n has a family and lengths of its own, on views of the same tensors."""

    def __init__(self, device, backend):
        self.inputs, self.backend = random_qkv(device, LONGEST, LONGEST, DIM, heads=4, kv_heads=2), backend
        self.lengths = torch.arange(LONGEST, dtype=torch.int32).repeat_interleave(4).view(-1, 4).to(device)

    def __call__(self, n):
        # A length of 1 would have Triton compile again.
        queries, keys = 2 + n * 37 % 499, 2 + n * 101 % (LONGEST - 3)
        (q,), (k, v) = (x[:, :, :queries] for x in self.inputs[:1]), (x[:, :, :keys] for x in self.inputs[1:])
        if n % 4 == 0:
            return attn.flash_with_lse(q, k, v, backend=self.backend)
        if n % 4 == 1:
            return attn.sage_with_lse(q, k, v, is_causal=True, precision=QUANTIZED, backend=self.backend)
        if n % 4 == 2:
            return training_step(q, k, v, self.backend)
        return attn.kvcache_with_lse(q[:, :, :1], k, v, self.lengths[keys - 1, :1], backend=self.backend)


def as_words(results):
    return torch.cat([x.flatten().view(torch.int32) for x in results])


def memory_in_use():
    """In bytes, but for Python's objects. The card's is known only to a process that has it to itself."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return {
        "objects": sys.getallocatedblocks(),
        "host": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
        "tensors": torch.cuda.memory_allocated(),
        "card": 0 if "PYTEST_XDIST_WORKER" in os.environ else total - free,
    }
