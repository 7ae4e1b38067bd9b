"""The mma.sync kernels fit each card that they serve, keep their tiles in registers, and use its tensor cores."""

import itertools
import re
import subprocess

import pytest
import torch

from torch_attn_ops.backends import cuda
from torch_attn_ops.backends.cuda.forward_variants import MaskKind, Sm80Forward, forward_variant
from torch_attn_ops.backends.cuda.tiles import resident_blocks
from torch_attn_ops.backends.cuda.variants import Append, Decode, Summarize, decode_variant, quantize_variant
from torch_attn_ops.jit import nvrtc
from torch_attn_ops.meta.device import SHARED_MEMORY, Capabilities

from .cuda_variants import ALIBI, E4M3, FP8_CACHE, QV, cache_call_of, call_of, forward_on, is_quiet

pytest.importorskip("cuda.bindings")
triton = pytest.importorskip("triton")  # which brings cuobjdump

ARCHS = [80, 86, 87, 89, 100, 120]
FP16 = {"dtype": torch.float16}
BOOL, KEY_BOOL = MaskKind("boolean"), MaskKind("boolean", key_mask=True)
BIAS, KEY_BIAS, FP32_BIAS = (MaskKind(*kind, True, 16) for kind in [("bf16", False), ("bf16", True), ("fp32", False)])
TERMS = {"softcap": 30.0, "dropout_p": 0.1, **ALIBI}

# The products of a plain bf16 call. The quantized ones also rotate Q, by the first.
IN_BF16, IN_FP16, IN_INT8 = "HMMA.16816.F32.BF16", "HMMA.16816.F16", "IMMA.16832.S8.S8"
FP8_SCORES, FP8_VALUES = "QMMA.16832.F32.E4M3.E4M3", "QMMA.16832.F16.E4M3.E4M3"
AMPERE = {"exact": {IN_BF16}, "int8": {IN_BF16, IN_INT8}}
GEFORCE = {"exact": {IN_BF16}, "int8": {IN_BF16, IN_INT8, IN_FP16}}
WITH_FP8 = GEFORCE | {"int8_fp8": {IN_BF16, IN_INT8, FP8_VALUES}, "fp8": {IN_BF16, FP8_SCORES, FP8_VALUES}}
WIDENING_FP8 = AMPERE | {"int8_fp8": {IN_BF16, IN_INT8, IN_FP16}, "fp8": {IN_BF16, "HMMA.16816.F32", IN_FP16}}
PRODUCTS = {80: AMPERE, 86: GEFORCE, 87: AMPERE, 89: WITH_FP8, 100: WIDENING_FP8, 120: WITH_FP8}


def compiled(variant, arch):
    """The machine code, once it is seen to fit as many times as the host counts on, and up to D 128 to spill little."""
    cubin, log = nvrtc.compile_program(variant.program(arch))
    is_wide = isinstance(variant, Sm80Forward | Decode) and max(variant.head_dim, variant.value_dim) > 128
    assert "warning" not in log if is_wide else is_quiet(log), f"{variant}\n{log}"
    if hasattr(variant, "shared_bytes"):
        static = max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
        assert resident_blocks(static + variant.shared_bytes, SHARED_MEMORY[arch]) >= variant.blocks > 0, variant
    return cubin


def instructions(cubin, folder):
    (path := folder / "kernel.cubin").write_bytes(cubin)
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", path], text=True)
    return set(re.findall(r"\*/\s+(?:@!?U?P\d )?([A-Z][\w.]*)", listing))


def test_these_are_all_the_cards_but_hopper():
    assert sorted([*ARCHS, 90]) == sorted(cuda.ARCHS)


@pytest.mark.parametrize(("arch", "precision"), [(arch, each) for arch in ARCHS for each in PRODUCTS[arch]])
def test_each_precision_has_its_instructions(arch, precision, tmp_path):
    found = instructions(compiled(forward_on(arch, precision, 128), arch), tmp_path)
    assert {name for name in found if "MMA" in name} == PRODUCTS[arch][precision]
    assert {"LDSM", "LDGSTS"} <= {name.partition(".")[0] for name in found}


@pytest.mark.parametrize(
    ("arch", "precision", "dims", "options"),
    [
        (80, "exact", (64,), {"layout": "packed", **FP16}),
        (80, "int8", (128,), {"mask": BOOL}),
        (80, "exact", (128,), {"mask": BIAS}),
        (80, "int8", (192, 128), {"staged": "qk"}),
        (86, "int8", (64,), {"mask": KEY_BOOL}),
        (86, "exact", (128,), {"mask": BOOL, **TERMS}),
        (86, "exact", (256,), {"mask": FP32_BIAS}),
        (87, "int8", (64,), {"softcap": 30.0}),
        (87, "exact", (96,), ALIBI),
        (89, "int8_fp8", (64,), {"layout": "packed"}),
        (89, "int8", (128,), {"mask": KEY_BIAS, **FP16}),
        (89, "fp8", (128,), {"mask": MaskKind("fp64", mask_is_added=True), "with_remainder": True, **TERMS}),
        (89, "int8_fp8", (256,), {"mask": BIAS}),
        (100, "exact", (64,), {"dropout_p": 0.1}),
        (100, "int8", (256,), {}),
        (120, "int8", (64,), {}),
        (120, "fp8", (128,), E4M3),
        (120, "int8", (256,), {"mask": BOOL}),
    ],
)
def test_head_sizes_and_options(arch, precision, dims, options):
    assert b"attn_forward_sm%d" % arch in compiled(forward_on(arch, precision, *dims, **options), arch)


@pytest.mark.parametrize(
    ("arch", "precision", "dim", "cache_call"),
    [
        (80, "int8", 128, cache_call_of(128, **FP8_CACHE)),
        (86, "int8", 256, cache_call_of(576, 512, heads=128)),
        (87, "int8", 64, cache_call_of(64, layout="packed")),
        (89, "int8_fp8", 128, cache_call_of(128, heads=64)),
        (100, "fp8", 192, cache_call_of(64, 512, heads=16, **QV)),
        (120, "int8_fp8", 64, cache_call_of(256, **FP8_CACHE)),
    ],
    ids=ARCHS,
)
def test_the_other_kernels(arch, precision, dim, cache_call):
    variants = [
        quantize_variant(call_of(precision, dim), arch, shares=arch % 2 == 0),
        decode_variant(cache_call, arch),
        Append("bf16", "bf16", "e4m3", "fp32", interleaved=False),
        Summarize("bf16"),
    ]
    if cache_call.value_dim <= 256:
        variants.append(forward_variant(cache_call, arch, MaskKind()))
    for variant in variants:
        assert variant.suffix(arch).encode() in compiled(variant, arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_forward_keeps_eight_warps_on_a_multiprocessor(arch):
    dims, masks = (64, 96, 128, 192, 256), (MaskKind(), BOOL, BIAS, KEY_BIAS, FP32_BIAS)
    for *call, mask, terms in itertools.product(PRODUCTS[arch], dims, dims, masks, ({}, TERMS)):
        variant = forward_on(arch, *call, mask=mask, **terms)
        assert resident_blocks(variant.shared_bytes, SHARED_MEMORY[arch]) >= variant.blocks == variant.bands, variant


@pytest.mark.parametrize("arch", ARCHS)
def test_decoding_fits_or_is_refused(arch):
    card = Capabilities(torch.device("cpu"), "", arch, nvrtc_fault=None)
    for dims, heads, options in itertools.product([(8,), (128,), (256,), (576, 512), (576,)], (1, 128), ({}, QV)):
        call = cache_call_of(*dims, heads=heads, **options)
        too_wide = SHARED_MEMORY[arch] < 100 << 10 and dims[0] == 576 and options == QV
        assert (decode_variant(call, arch).shared_bytes > SHARED_MEMORY[arch]) == too_wide
        assert ["shared memory" in reason for reason in cuda.cache_refusals(call, card)] == [True] * too_wide


@pytest.mark.parametrize(
    ("arch", "release", "refused"), [(89, (12, 6), True), (89, (12, 8), False), (90, (12, 6), False)]
)
def test_fp8_needs_a_compiler_that_sums_it_in_fp16(arch, release, refused):
    card = Capabilities(torch.device("cpu"), "", arch, nvrtc_fault=None, nvrtc_release=release)
    reasons = ["int8_fp8 needs NVRTC 12.8 or newer on this GPU, not 12.6"] * refused
    assert cuda.refusals(call_of("int8_fp8", 128), card) == reasons
    assert not cuda.refusals(call_of("int8", 128), card)
