"""A covering set of CUDA variants compiles with no GPU, keeps its products asynchronous and its tiles in registers."""

import dataclasses
import re

import pytest
import torch

from torch_attn_ops import explain, kvcache
from torch_attn_ops.backends.cuda.variants import (
    Append,
    MaskKind,
    Probe,
    Summarize,
    backward_variants,
    decode_variant,
    forward_variant,
    quantize_variant,
    staging_variant,
)
from torch_attn_ops.jit import nvrtc
from torch_attn_ops.meta.staging import Staging

from .cases import dense_call

pytest.importorskip("cuda.bindings")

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


def assert_compiles_cleanly(variant, kernels=1):
    log = nvrtc.compile_program(variant.program(90)).log
    assert "warning" not in log
    assert "Performance Loss" not in log  # wgmma was serialized, or setmaxnreg ignored
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
    assert len(spills) == kernels
    assert max(spills) <= 16
    return log


def assert_forward_compiles(call, mask=None, with_remainder=False):
    variant = forward_variant(call, mask or MaskKind(), with_remainder)
    # With fewer, the warpgroups would wait for ever for those that they ask for.
    assert f"Used {128 if variant.groups == 3 else 168} registers" in assert_compiles_cleanly(variant)


@pytest.mark.parametrize("dims", [(64,), (96,), (128,), (192, 128), (192,), (256,)], ids=str)
@pytest.mark.parametrize("precision", ["exact", "int8", "int8_fp8"])
def test_each_row_of_the_tile_table(precision, dims):
    assert_forward_compiles(call_of(precision, *dims))


@pytest.mark.parametrize(
    ("precision", "changes"),
    [
        ("exact", {"dtype": torch.float16, "softcap": 30.0}),
        ("exact", ALIBI),
        ("exact", {"dropout_p": 0.1}),
        ("int8", {"dtype": torch.float16, "layout": "packed"}),
        ("int8_fp8", {"staged": "qkv"}),
        ("fp8", {}),
        ("fp8", E4M3),
    ],
    ids=str,
)
def test_options(precision, changes):
    assert_forward_compiles(call_of(precision, 128, **changes))


@pytest.mark.parametrize(
    ("precision", "dim", "mask"),
    [
        ("int8_fp8", 128, MaskKind("boolean", key_mask=True)),
        ("int8", 128, MaskKind("boolean")),
        ("int8_fp8", 128, MaskKind("bf16", key_mask=True, mask_is_added=True, mask_copy_bytes=16)),
        ("exact", 128, MaskKind("bf16", mask_is_added=True, mask_copy_bytes=16)),
        ("int8_fp8", 128, MaskKind("fp32", mask_is_added=True, mask_copy_bytes=4)),
        ("exact", 256, MaskKind("fp32", mask_is_added=True, mask_copy_bytes=16)),
    ],
    ids=str,
)
def test_masks(precision, dim, mask):
    assert_forward_compiles(call_of(precision, dim), mask)


@pytest.mark.parametrize(
    ("precision", "mask"), [("exact", MaskKind("boolean")), ("int8_fp8", MaskKind("fp64", mask_is_added=True))]
)
def test_everything_at_once(precision, mask):
    assert_forward_compiles(call_of(precision, 128, softcap=30.0, dropout_p=0.1, **ALIBI), mask)


def test_an_fp8_forward_that_will_be_differentiated():
    assert_forward_compiles(call_of("fp8", 128), with_remainder=True)


@pytest.mark.parametrize("dtype", ["boolean", "fp16", "fp64"])
def test_the_summary_of_a_mask(dtype):
    assert_compiles_cleanly(Summarize(dtype))


@pytest.mark.parametrize(
    ("call", "shares"),
    [
        (call_of("int8", 64, dtype=torch.float16), False),
        (call_of("int8_fp8", 128), False),
        (call_of("int8_fp8", 128), True),
        (call_of("fp8", 192, 256, layout="packed"), False),
        (call_of("fp8", 128, **E4M3), False),
    ],
)
def test_quantize(call, shares):
    assert_compiles_cleanly(quantize_variant(call, shares), kernels=2)


@pytest.mark.parametrize(("role", "interleaved"), [("q", True), ("k", False)])
def test_staging_with_norm_and_rotary(role, interleaved):
    staging = Staging(role, torch.device("cpu"), torch.bfloat16, 1, 1, 1, 128, 1e-6, 64, interleaved, "cuda")
    assert_compiles_cleanly(staging_variant(staging, shares=False), kernels=2)


@pytest.mark.parametrize(
    ("dims", "changes"),
    [
        ((128,), {}),
        ((128,), FP8_CACHE),
        ((128,), {"heads": 64}),
        ((72,), {"heads": 32, "dtype": torch.float16, "cache_dtype": torch.float16}),
        ((256,), {"heads": 64, "softcap": 30.0, **ALIBI, **FP8_CACHE}),
        ((64, 512), {"heads": 16, **QV}),
        ((64, 256), {"heads": 128, **QV, **FP8_CACHE}),
        ((576, 512), {"heads": 128}),
        ((576,), {"heads": 128, **QV}),
    ],
    ids=str,
)
def test_decoding(dims, changes):
    assert_compiles_cleanly(decode_variant(cache_call_of(*dims, **changes)), kernels=2)


@pytest.mark.parametrize(("dim", "changes"), [(128, {}), (128, {"layout": "packed", **FP8_CACHE}), (256, {})], ids=str)
def test_the_forward_loop_over_a_cache(dim, changes):
    assert_forward_compiles(cache_call_of(dim, **changes))


@pytest.mark.parametrize(
    "variant",
    [
        Append("bf16", "bf16", "bf16", "fp32", interleaved=False),
        Append("fp16", "fp16", "e4m3", "e5m2", interleaved=True),
        Append("bf16", "e4m3", "e4m3", "none", interleaved=False),
    ],
    ids=str,
)
def test_appending(variant):
    assert_compiles_cleanly(variant, kernels=2)


@pytest.mark.parametrize(
    ("precision", "dims", "mask_type", "changes"),
    [
        ("exact", (64,), "none", {}),
        ("exact", (128,), "none", {"dtype": torch.float16, "layout": "packed"}),
        ("exact", (128,), "bf16", {"dropout_p": 0.1, **ALIBI}),
        ("exact", (192, 128), "boolean", {"softcap": 30.0}),
        ("fp8", (128,), "none", {}),
        ("fp8", (64, 256), "none", {"softcap": 30.0, "dropout_p": 0.1}),
    ],
    ids=str,
)
def test_the_backward(precision, dims, mask_type, changes):
    passes, main = backward_variants(call_of(precision, *dims, **changes), mask_type)
    assert_compiles_cleanly(passes, kernels=2)
    assert "Used 168 registers" in assert_compiles_cleanly(main)


@pytest.mark.parametrize("arch", [75, 80, 89, 90])
def test_the_probe_compiles_for_cards_that_have_no_kernel_too(arch):
    assert b"attn_probe" in nvrtc.compile_program(Probe().program(arch)).cubin
