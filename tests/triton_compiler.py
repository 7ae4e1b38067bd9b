"""Compiles the kernels that a call would launch, for any card, with no GPU. Triton's interpreter must be off.

python -m tests.triton_compiler '[[90, "int8", 128, "bfloat16", "window key_mask"]]'
python -m tests.triton_compiler '[[90, 128, "bfloat16", "paged append", 1]]' cache
python -m tests.triton_compiler '[[90, "exact", 128, "bfloat16", "bias mask_gradient"]]' backward
"""

import contextlib
import functools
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

import torch_attn_ops
from torch_attn_ops.meta.device import Capabilities

BATCH, HEADS = 2, 4


class AbsentCard:
    """The part of a Triton driver that compiling asks for."""

    def __init__(self, arch):
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: arch  # Triton keeps its compiled kernels by device
        self.get_current_stream = lambda device: 0


@functools.cache
def capabilities(arch):
    return Capabilities(torch.device("cpu"), "", arch, multiprocessors=132)


@contextlib.contextmanager
def compiling_for(arch):
    """Gives a list of the kernels that the ops would have launched on that card."""
    triton.runtime.driver.set_active(AbsentCard(arch))
    kernels, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        kernels.append(run(kernel, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("torch_attn_ops.dispatch.choice.probe", return_value=capabilities(arch)),
        mock.patch("torch_attn_ops.backends.triton.device_fault", return_value=None),
    ):
        yield kernels


def options_named(names, q_len, k_len):
    lengths, edges = torch.ones(BATCH, dtype=torch.int32), torch.arange(BATCH + 1, dtype=torch.int32)
    choices = {
        "packed": {"cu_seqlens_q": edges, "cu_seqlens_k": edges},
        "seqused": {"seqused_q": lengths, "seqused_k": lengths},
        "window": {"window_size": (0, 5)},
        "softcap": {"softcap": 30.0},
        "alibi": {"alibi_slopes": torch.ones(HEADS)},
        "sinks": {"sinks": torch.ones(HEADS)},
        "dropout": {"dropout_p": 0.1},
        "negative": {"scale": -0.1},
        "descales": {f"{name}_descale": torch.ones(BATCH, HEADS) for name in "qkv"},
        "key_mask": {"attn_mask": torch.ones(BATCH, 1, 1, k_len, dtype=torch.bool)},
        "key_bias": {"attn_mask": torch.ones(BATCH, 1, 1, k_len)},
        "mask": {"attn_mask": torch.ones(q_len, -(-k_len // 16) * 16, dtype=torch.bool)[:, :k_len]},
        "sliding_mask": {"attn_mask": torch.ones(q_len + k_len - 1, dtype=torch.bool).unfold(0, k_len, 1)},
        "bias": {"attn_mask": torch.ones(k_len, -(-q_len // 16) * 16).T[:q_len]},
    }
    return {key: value for name in names for key, value in choices[name].items()}


def compile_call(arch, precision, dims, dtype, features="", q_len=300, k_len=300):
    """The compiled kernels, in the order of their launches.

    `dims` is D or [D, Dv]. `features` holds names from `options_named`, and "staged", "halves" or "interleaved" to
    stage the inputs: as they are, or with a norm and that kind of rotary.
    """
    names = set(features.split())
    q, k, v = empty_qkv(dims, dtype, q_len, k_len, "packed" in names)
    staging = names & {"staged", "halves", "interleaved"}
    options = options_named(names - staging, q_len, k_len) | {"backend": "triton"}
    with compiling_for(arch) as kernels:
        if staging:
            forms = stage(q, k, v if precision == "int8_fp8" else None, *staging, options.get("seqused_k"))
            torch_attn_ops.sage_staged(*forms, *([v] if precision == "int8" else []), **options)
        elif precision == "fp8":
            torch_attn_ops.fp8_with_lse(q, k, v, **options)
        else:
            torch_attn_ops.sage_with_lse(q, k, v, precision=precision, **options)
    return kernels


def compile_backward(arch, precision, dims, dtype, features="", q_len=300, k_len=300):
    """As `compile_call`, of the backward alone. "mask_gradient" in `features` asks for that of a float mask."""
    names = set(features.split())
    options = options_named(names - {"mask_gradient"}, q_len, k_len) | {"backend": "triton"}
    inputs = [x.requires_grad_() for x in empty_qkv(dims, dtype, q_len, k_len, "packed" in names)]
    if "mask_gradient" in names:
        inputs.append(options["attn_mask"].requires_grad_())
    attend = torch_attn_ops.fp8_with_lse if precision == "fp8" else torch_attn_ops.flash_with_lse
    with compiling_for(arch) as kernels, mock.patch("torch_attn_ops.backends.triton.forward"):
        results = attend(*inputs[:3], **options)
        torch.autograd.grad(results, inputs, [torch.empty_like(result) for result in results])
    return kernels


def empty_qkv(dims, dtype, q_len, k_len, packed):
    dim, value_dim = (dims, dims) if isinstance(dims, int) else dims
    shapes = (q_len, dim), (k_len, dim), (k_len, value_dim)
    tensors = [torch.empty(BATCH, HEADS, *shape, dtype=getattr(torch, dtype)) for shape in shapes]
    return [x.view(-1, HEADS, x.shape[3]) for x in tensors] if packed else tensors


def stage(q, k, v, kind, used):
    def fused(x):
        if kind == "staged":
            return {}
        angles = torch.ones(x.shape[2], x.shape[3] // 2)
        norm = {"norm_eps": 1e-6, "norm_weight": torch.ones(x.shape[3])}
        return norm | {"cos": angles, "sin": angles, "interleaved": kind == "interleaved"}

    mean = torch.ones(BATCH, HEADS, k.shape[3]) if kind == "interleaved" else None
    forms = [
        torch_attn_ops.quantize_q(q, backend="triton", **fused(q)),
        torch_attn_ops.quantize_k(k, backend="triton", mean=mean, seqused_k=used, **fused(k)),
    ]
    return forms if v is None else [*forms, torch_attn_ops.quantize_v(v, backend="triton", seqused_k=used)]


def compile_cache_call(arch, dims, dtype, features="", q_len=1, k_len=1024):
    """As `compile_call`, of `kvcache`. `features` holds "packed", "e4m3" for the caches, and names of options."""
    dim, value_dim = (dims, dims) if isinstance(dims, int) else dims
    names, dtype = set(features.split()), getattr(torch, dtype)
    sizes = dim, value_dim
    q, qv, k, v = (torch.zeros(BATCH, q_len, heads, size, dtype=dtype) for heads in (HEADS, 2) for size in sizes)
    stored = torch.float8_e4m3fn if "e4m3" in names else dtype
    caches = [torch.empty(BATCH, k_len, 2, size, dtype=stored) for size in sizes]
    zeros, edges = torch.zeros(BATCH, dtype=torch.int32), torch.arange(BATCH + 1, dtype=torch.int32)
    if "packed" in names:
        q, qv, k, v = (x.flatten(0, 1) for x in (q, qv, k, v))
    if "strided" in names:
        caches = [x.mT.contiguous().mT for x in caches]
    angles = torch.ones(k_len, dim // 2, dtype=stored)
    choices = {
        "packed": {"cu_seqlens_q": edges} | ({"cu_seqlens_k_new": edges} if "append" in names else {}),
        "paged": {"page_table": torch.zeros(BATCH, 3, dtype=torch.int32)},
        "append": {"k": k, "v": v},
        "rows": {"cache_batch_idx": zeros, "cache_leftpad": zeros},
        "halves": {"rotary_cos": angles, "rotary_sin": angles, "rotary_interleaved": False},
        "interleaved": {"rotary_cos": angles, "rotary_sin": angles},
        "qv": {"qv": qv},
        "e4m3": {f"{name}_descale": torch.ones(BATCH, 2) for name in "qkv"},
        "strided": {},
    }
    options = {key: value for name in names & set(choices) for key, value in choices[name].items()}
    options |= options_named(names - set(choices), q_len, k_len)
    with compiling_for(arch) as kernels:
        torch_attn_ops.kvcache(q, *caches, zeros, tensor_layout="NHD", backend="triton", **options)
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


def instructions(kernel):
    return sorted(set(re.findall(r"\b(?:wgmma|mma|tcgen05|cp)\.[\w.]+", kernel.asm["ptx"])))


def report(*variant):
    kernels = compile_call(*variant)
    lengths = [(1, 1), (16, 8192)] if len(variant) == 4 else []
    others = [compile_call(*variant, "", *pair) for pair in lengths]
    return {
        "shared": max(kernel.metadata.shared for kernel in kernels),
        "serialized": is_serialized(kernels[-1]),
        "instructions": instructions(kernels[-1]),
        "variants": len({kernel.hash for launches in (kernels, *others) for kernel in launches}),
        "launches": len(kernels),
    }


def cache_report(arch, dims, dtype, features, q_len):
    kernels, longer = (compile_cache_call(arch, dims, dtype, features, q_len, k_len) for k_len in (1024, 4099))
    (attend,) = (kernel for kernel in kernels if kernel.name.startswith("attn_decode"))
    return {
        "shared": max(kernel.metadata.shared for kernel in kernels),
        "serialized": is_serialized(attend),
        "wide_copies": len(re.findall(r"cp\.async\.cg\.shared\.global .*, 0x10", attend.asm["ptx"])),
        "variants": len({kernel.hash for kernel in kernels + longer}),
        "launches": len(kernels),
    }


def backward_report(arch, precision, dims, dtype, features):
    kernels, others = (compile_backward(arch, precision, dims, dtype, features, *n) for n in ((304, 304), (16, 4096)))
    loops = [kernel for kernel in kernels if kernel.name.startswith("attn_backward_triton")]  # for keys, for queries
    return {
        "shared": max(kernel.metadata.shared for kernel in kernels),
        "serialized": any(map(is_serialized, loops)),
        "instructions": [instructions(kernel) for kernel in loops],
        "atomics": sum(len(re.findall(r"\b(?:atom|red)\.", kernel.asm["ptx"])) for kernel in kernels),
        "recompiled": len({kernel.hash for kernel in others} - {kernel.hash for kernel in kernels}),
    }


if __name__ == "__main__":
    reporter = {"cache": cache_report, "backward": backward_report}[sys.argv[2]] if sys.argv[2:] else report
    print(json.dumps([reporter(*variant) for variant in json.loads(sys.argv[1])]))
