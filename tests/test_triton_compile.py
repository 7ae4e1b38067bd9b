"""The Triton kernels compile for each card, fit it, and use its tensor cores. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The most that a block may ask for, in KB, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}

# Each precision's largest tiles on the cards with least shared memory, and Hopper's. Then every option, and the
# variants that come nearest to a card's limit: the interpreter accepts much that the compiler does not.
VARIANTS = [
    (80, "int8", 64, "float16"),
    (86, "exact", 128, "float16"),
    (86, "int8", 128, "bfloat16"),
    (86, "exact", [576, 7], "float16", "negative key_bias"),
    (86, "exact", 128, "float32", "bias"),
    (87, "exact", 256, "float16", "bias"),
    (89, "int8_fp8", 128, "bfloat16"),
    (89, "int8_fp8", 128, "float32", "negative"),
    (90, "exact", 128, "bfloat16"),
    (90, "int8", 128, "bfloat16"),
    (90, "int8_fp8", 64, "float16"),
    (90, "exact", 64, "bfloat16", "packed seqused window softcap alibi sinks dropout"),
    (90, "exact", 256, "bfloat16", "mask seqused"),
    (90, "exact", 64, "bfloat16", "sliding_mask"),
    (90, "exact", 40, "float32", "bias softcap"),
    (90, "int8", [256, 64], "bfloat16", "key_mask"),
    (90, "int8_fp8", 64, "bfloat16", "halves seqused"),
    (90, "fp8", 64, "float8_e4m3fn", "packed descales"),
    (100, "int8_fp8", 64, "bfloat16"),
    (120, "exact", 64, "bfloat16"),
    (120, "int8", 128, "float16"),
]


# Of calls on a cache, with the number of queries last: decoding, and the tiles that come nearest to a card's limit.
CACHE_VARIANTS = [
    (80, 64, "float16", "e4m3 append halves", 1),
    (86, 128, "float32", "paged qv", 1),
    (90, 128, "bfloat16", "", 1),
    (90, 128, "bfloat16", "paged packed append interleaved rows window softcap alibi sinks", 200),
]


# Hopper's fastest tiles, then every role, precision and option on the cards with least shared memory.
BACKWARD_VARIANTS = [
    (90, "exact", 128, "bfloat16", ""),
    (86, "exact", 128, "float16", "bias mask_gradient softcap"),
    (89, "fp8", 64, "bfloat16", "packed seqused window alibi sinks dropout"),
]


def compiled(variants, *kind):
    command = [sys.executable, "-m", "tests.triton_compiler", json.dumps(variants), *kind]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    reports = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))
    return zip(variants, reports, strict=True)


def test_cache_kernels_fit_the_card_and_copy_ahead():
    for variant, report in compiled(CACHE_VARIANTS, "cache"):
        assert report["shared"] <= SHARED_MEMORY[variant[0]] * 1024, variant
        assert report["variants"] == report["launches"], f"other lengths recompile {variant}"
        assert report["wide_copies"] > 0, f"keys are not copied ahead, 16 bytes at a time, in {variant}"
        assert not report["serialized"], variant


def test_gradient_kernels_fit_the_card_and_copy_ahead():
    for variant, report in compiled(BACKWARD_VARIANTS, "backward"):
        arch, precision = variant[:2]
        assert report["shared"] <= SHARED_MEMORY[arch] * 1024, variant
        assert report["recompiled"] == 0, f"other lengths recompile {variant}"
        assert report["atomics"] == 0, f"the bits of {variant} depend on the order of its programs"
        wanted = ["wgmma", "cp.async.bulk.tensor"] if arch == 90 else ["mma", "cp.async.cg"]
        wanted += [".e4m3.e4m3"] * (precision == "fp8")
        for used in report["instructions"]:
            assert [text for text in wanted if text not in " ".join(used)] == [], variant
        assert not report["serialized"], variant


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_kernels_fit_the_card(arch):
    for variant, report in compiled([variant for variant in VARIANTS if variant[0] == arch]):
        assert report["shared"] <= SHARED_MEMORY[arch] * 1024, variant
        assert report["variants"] == report["launches"], f"other lengths recompile {variant}"
        wanted = ["wgmma" if arch == 90 else "mma", "cp.async.bulk.tensor" if arch >= 90 else "cp.async.cg"]
        wanted += [".s8.s8"] * (variant[1].startswith("int8") and arch != 100)
        assert [text for text in wanted if text not in " ".join(report["instructions"])] == [], variant
        assert not report["serialized"], variant
