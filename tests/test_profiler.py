"""A profile shows which kernels are these ops', what they do, at which precision, and inside which op."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import torch_attn_ops as attn
from torch_attn_ops.backends.cuda import forward_variants
from torch_attn_ops.meta.arguments import describe

from .cache_cases import case
from .cases import every_precision, random_qkv
from .conftest import ARCH, BACKENDS
from .gradient_cases import both_backwards

each_gpu_backend = pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "torch"], indirect=True)


def family(precision):
    return ("fp8", {}) if precision == "fp8" else ("sage", {"precision": precision})


def kernels_by_op(run):
    """The names of our kernels, under the innermost op that launched them."""
    run()  # the first call compiles, and may run the probe's kernel
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    found = {}
    for event in profiler.events():
        if event.name.startswith("attn::") and event.kernels:
            found.setdefault(event.name, set()).update(kernel.name for kernel in event.kernels)
    return found


def kernel_name(job, backend, details, cache=""):
    return f"attn_{job}_sm{ARCH}_{details}_d64{cache}" if backend == "cuda" else f"attn_{job}_triton_{details}{cache}"


def test_the_public_op_and_the_backward_are_ranges_on_the_host():
    inputs = [x.requires_grad_() for x in random_qkv("cpu", 4, 4)]
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        attn.flash(*inputs, backend="torch").sum().backward()
        with torch.no_grad():
            attn.sage(*inputs, backend="torch")
    assert {event.name for event in profiler.events()} >= {
        "attn::flash",
        "attn::_backward_with_remainder",
        "attn::sage",
    }


@pytest.mark.parametrize(
    ("precision", "dims", "suffix"),
    [
        ("exact", (64, 64), "_exact_bf16_d64"),
        ("int8", (192, 128), "_int8_bf16_d192_dv128"),
        ("int8_fp8", (128, 128), "_int8_fp8_bf16_d128"),
        ("fp8", (120, 120), "_fp8_bf16_d128"),
    ],
)
def test_a_cuda_variant_is_named_by_its_precision(precision, dims, suffix):
    call, _ = describe(*random_qkv("cpu", 1, 1, dims[0], value_dim=dims[1]), (precision,))
    for arch in 90, 89:
        variant = forward_variants.forward_variant(call, arch, forward_variants.MaskKind())
        assert variant.suffix(arch) == f"_sm{arch}{suffix}"


@pytest.mark.gpu
@each_gpu_backend
@every_precision
def test_the_forward(device, backend, precision):
    inputs, (op, options) = random_qkv(device, 300, 300), family(precision)
    found = kernels_by_op(lambda: getattr(attn, op)(*inputs, backend=backend, **options))
    assert kernel_name("forward", backend, f"{precision}_bf16") in found[f"attn::{op}"]
    assert any(name.startswith("attn_quantize_") for name in found[f"attn::{op}"]) == (precision != "exact")


@pytest.mark.gpu
@each_gpu_backend
@both_backwards
@pytest.mark.backward
def test_the_backward(device, backend, precision):
    inputs, (op, options) = [x.requires_grad_() for x in random_qkv(device, 300, 300)], family(precision)
    out = getattr(attn, op)(*inputs, backend=backend, **options)
    found = kernels_by_op(lambda: torch.autograd.grad(out, inputs, out, retain_graph=True))
    wanted = {kernel_name(job, backend, f"{precision}_bf16") for job in ("backward_prepare", "backward")}
    assert wanted <= found["attn::_backward_with_remainder"]


@pytest.mark.gpu
@each_gpu_backend
def test_decoding(device, backend):
    arguments = case(device, new=1)
    names = kernels_by_op(lambda: attn.kvcache(**arguments, backend=backend))["attn::kvcache"]
    assert kernel_name("decode", backend, "exact_bf16", "_cache_bf16") in names
    assert any(name.startswith("attn_append_") for name in names)
