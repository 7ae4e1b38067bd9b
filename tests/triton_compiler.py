"""Compiles the kernels that a call would launch, for any card, with no GPU. Triton's interpreter must be off."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_attn_ops.backends import triton as backend
from torch_attn_ops.meta.call import Tensors
from torch_attn_ops.meta.device import Capabilities

from .cases import dense_call


class AbsentCard:
    """The part of a Triton driver that compiling asks for."""

    def __init__(self, arch):
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: arch  # Triton keeps its compiled kernels by device
        self.get_current_stream = lambda device: 0


def compile_call(arch, precision, dim, dtype=torch.bfloat16, q_len=300, k_len=300, with_lse=True):
    """The compiled kernels, in the order of their launches."""
    triton.runtime.driver.set_active(AbsentCard(arch))
    q, k = (torch.empty(2, 4, length, dim, dtype=dtype) for length in (q_len, k_len))
    kernels, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        kernels.append(run(kernel, *args, warmup=True, **kwargs))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        lse = torch.empty(q.shape[:3]) if with_lse else None
        backend.forward(dense_call(q, k, precision), Capabilities(q.device, "", arch), Tensors(q, k, k), q, lse)
    return kernels


def dump(kernel, flag):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin], text=True)


def is_serialized(kernel):
    """Whether ptxas gave up on overlapping Hopper's matrix instructions, and waits after each one."""
    sass = dump(kernel, "-sass") if "wgmma" in kernel.asm["ptx"] else ""
    return 0 < sass.count("GMMA") <= sass.count("WARPGROUP.DEPBAR")


def report(arch, precision, dim, dtype):
    kernels = compile_call(arch, precision, dim, getattr(torch, dtype))
    others = [compile_call(arch, precision, dim, getattr(torch, dtype), *lengths) for lengths in ((1, 1), (16, 8192))]
    return {
        "shared": max(kernel.metadata.shared for kernel in kernels),
        "serialized": is_serialized(kernels[-1]),
        "instructions": sorted(set(re.findall(r"\b(?:wgmma|mma|tcgen05|cp)\.[\w.]+", kernels[-1].asm["ptx"]))),
        "variants": len({kernel.hash for launches in (kernels, *others) for kernel in launches}),
        "launches": len(kernels),
    }


if __name__ == "__main__":
    print(json.dumps([report(*variant) for variant in json.loads(sys.argv[1])]))
