"""Every CUDA variant compiles with no GPU, keeps its products asynchronous and its tiles in registers."""

import re

import pytest
import torch

from torch_attn_ops.backends.cuda.variants import Probe, forward_variant, quantize_variant
from torch_attn_ops.backends.limits import HEAD_DIMS
from torch_attn_ops.jit import nvrtc

from .cases import dense_call, each_dtype

pytest.importorskip("cuda.bindings")
each_head_dim = pytest.mark.parametrize("dim", HEAD_DIMS)


def call_of(dtype, dim, precision):
    q = torch.empty(1, 1, 1, dim, dtype=dtype)
    return dense_call(q, q, precision)


def assert_compiles_cleanly(variant, kernels):
    log = nvrtc.compile_program(variant.program(90)).log
    assert "warning" not in log
    assert "Performance Loss" not in log  # wgmma was serialized, or setmaxnreg ignored
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
    assert len(spills) == kernels
    assert max(spills) <= 16
    return log


@each_dtype
@each_head_dim
def test_forward(dtype, dim, precision):
    log = assert_compiles_cleanly(forward_variant(call_of(dtype, dim, precision)), kernels=1)
    assert "Used 128 registers" in log  # with fewer, the warpgroups would wait for ever for those that they ask for


@each_dtype
@each_head_dim
@pytest.mark.parametrize("precision", ["int8", "int8_fp8"])
def test_quantize(dtype, dim, precision):
    assert_compiles_cleanly(quantize_variant(call_of(dtype, dim, precision)), kernels=2)


@pytest.mark.parametrize("arch", [75, 80, 89, 90])
def test_the_probe_compiles_for_cards_that_have_no_kernel_too(arch):
    assert b"attn_probe" in nvrtc.compile_program(Probe().program(arch)).cubin
