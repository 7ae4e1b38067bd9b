"""A covering set of Hopper's variants compiles with no GPU, keeps its products asynchronous and its tiles in registers.

Each test is one ninja build, as `python -m torch_attn_ops build` makes it.
"""

import itertools
from functools import partial

import pytest
import torch

from torch_attn_ops.backends.cuda.forward_variants import Forward, MaskKind, forward_variant
from torch_attn_ops.backends.cuda.variants import (
    Append,
    Backward,
    Probe,
    Summarize,
    backward_variants,
    decode_variant,
    quantize_variant,
    staging_variant,
)
from torch_attn_ops.jit import build, nvrtc
from torch_attn_ops.meta.staging import Staging

from .cuda_variants import ALIBI, E4M3, FP8_CACHE, QV, cache_call_of, call_of, forward_on, is_quiet

pytest.importorskip("cuda.bindings")

forward = partial(forward_on, 90)


def is_clean(variant, log):
    has_roles = isinstance(variant, (Forward, Backward))
    # With fewer registers, the warpgroups would wait for ever for those that they ask for.
    registers = 128 if isinstance(variant, Forward) and variant.groups == 3 else 168
    return (
        is_quiet(log)
        and "Performance Loss" not in log  # wgmma was serialized, or setmaxnreg ignored
        and (not has_roles or f"Used {registers} registers" in log)
    )


@pytest.fixture
def assert_compile_cleanly(tmp_path):
    def check(*variants):
        outcomes = zip(variants, build.fill([variant.program(90) for variant in variants], tmp_path), strict=True)
        faults = [f"{variant}\n{log}" for variant, (stored, log) in outcomes if not (stored and is_clean(variant, log))]
        assert not faults, "\n\n".join(faults)

    return check


@pytest.mark.parametrize("precision", ["exact", "int8", "int8_fp8"])
def test_each_row_of_the_tile_table(precision, assert_compile_cleanly):
    assert_compile_cleanly(*(forward(precision, *dims) for dims in [(64,), (96,), (128,), (192, 128), (192,), (256,)]))


def test_options(assert_compile_cleanly):
    assert_compile_cleanly(
        forward("exact", 128, dtype=torch.float16, softcap=30.0),
        forward("exact", 128, **ALIBI),
        forward("exact", 128, dropout_p=0.1),
        forward("int8", 128, dtype=torch.float16, layout="packed"),
        forward("int8_fp8", 128, staged="qkv"),
        forward("fp8", 128),
        forward("fp8", 128, with_remainder=True),
        forward("fp8", 128, **E4M3),
    )


def test_masks(assert_compile_cleanly):
    assert_compile_cleanly(
        forward("int8_fp8", 128, mask=MaskKind("boolean", key_mask=True)),
        forward("int8", 128, mask=MaskKind("boolean")),
        forward("int8_fp8", 128, mask=MaskKind("bf16", key_mask=True, mask_is_added=True, mask_copy_bytes=16)),
        forward("exact", 128, mask=MaskKind("bf16", mask_is_added=True, mask_copy_bytes=16)),
        forward("int8_fp8", 128, mask=MaskKind("fp32", mask_is_added=True, mask_copy_bytes=4)),
        forward("exact", 256, mask=MaskKind("fp32", mask_is_added=True, mask_copy_bytes=16)),
        *map(Summarize, ["boolean", "fp16", "fp64"]),
    )


def test_everything_at_once(assert_compile_cleanly):
    terms = {"softcap": 30.0, "dropout_p": 0.1, **ALIBI}
    assert_compile_cleanly(
        forward("exact", 128, mask=MaskKind("boolean"), **terms),
        forward("int8_fp8", 128, mask=MaskKind("fp64", mask_is_added=True), **terms),
    )


def test_quantize(assert_compile_cleanly):
    with_norm_and_rotary = torch.device("cpu"), torch.bfloat16, 1, 1, 1, 128, 1e-6, 64
    assert_compile_cleanly(
        quantize_variant(call_of("int8", 64, dtype=torch.float16), 90, shares=False),
        quantize_variant(call_of("int8_fp8", 128), 90, shares=False),
        quantize_variant(call_of("int8_fp8", 128), 90, shares=True),
        quantize_variant(call_of("fp8", 192, 256, layout="packed"), 90, shares=False),
        quantize_variant(call_of("fp8", 128, **E4M3), 90, shares=False),
        staging_variant(Staging("q", *with_norm_and_rotary, True, "cuda"), 90, shares=False),
        staging_variant(Staging("k", *with_norm_and_rotary, False, "cuda"), 90, shares=False),
    )


def test_decoding(assert_compile_cleanly):
    calls = [
        cache_call_of(128),
        cache_call_of(128, **FP8_CACHE),
        cache_call_of(128, heads=64),
        cache_call_of(72, heads=32, dtype=torch.float16, cache_dtype=torch.float16),
        cache_call_of(256, heads=64, softcap=30.0, **ALIBI, **FP8_CACHE),
        cache_call_of(64, 512, heads=16, **QV),
        cache_call_of(64, 256, heads=128, **QV, **FP8_CACHE),
        cache_call_of(576, 512, heads=128),
        cache_call_of(576, heads=128, **QV),
    ]
    assert_compile_cleanly(*(decode_variant(call, 90) for call in calls))


def test_the_forward_loop_over_a_cache(assert_compile_cleanly):
    calls = cache_call_of(128), cache_call_of(128, layout="packed", **FP8_CACHE), cache_call_of(256)
    assert_compile_cleanly(*(forward_variant(call, 90, MaskKind()) for call in calls))


def test_appending(assert_compile_cleanly):
    assert_compile_cleanly(
        Append("bf16", "bf16", "bf16", "fp32", interleaved=False),
        Append("fp16", "fp16", "e4m3", "e5m2", interleaved=True),
        Append("bf16", "e4m3", "e4m3", "none", interleaved=False),
    )


def test_the_backward(assert_compile_cleanly):
    pairs = [
        backward_variants(call_of("exact", 64), "none"),
        backward_variants(call_of("exact", 128, dtype=torch.float16, layout="packed"), "none"),
        backward_variants(call_of("exact", 128, dropout_p=0.1, **ALIBI), "bf16"),
        backward_variants(call_of("exact", 192, 128, softcap=30.0), "boolean"),
        backward_variants(call_of("fp8", 128), "none"),
        backward_variants(call_of("fp8", 64, 256, softcap=30.0, dropout_p=0.1), "none"),
    ]
    assert_compile_cleanly(*itertools.chain(*pairs))


@pytest.mark.parametrize("arch", [75, 90, 103])
def test_the_probe_compiles_for_cards_that_have_no_kernel_too(arch):
    assert b"attn_probe" in nvrtc.compile_program(Probe().program(arch)).cubin
