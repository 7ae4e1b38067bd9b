"""What the Triton back end refuses, and that it says why."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_attn_ops import flash, kvcache, rotary
from torch_attn_ops.backends.triton import refusals, staging_refusals
from torch_attn_ops.meta.device import Capabilities
from torch_attn_ops.meta.staging import Staging

from .cases import dense_call, random_qkv

pytest.importorskip("triton")


def card(arch):
    return Capabilities(torch.device("cuda", 0), "Some Card", arch)


@pytest.mark.parametrize(
    ("changes", "arch", "reasons"),
    [
        ({}, 80, []),
        ({"precision": "auto"}, 86, []),
        ({"precision": "int8_fp8", "k_len": 2**30}, 89, []),
        ({"precision": "int8_fp8"}, 86, ["int8_fp8 needs sm89 or newer, and the GPU is sm86"]),
        ({}, 75, ["the GPU is sm75, older than sm80"]),
        ({}, None, ["the device, Some Card, is not an NVIDIA GPU"]),
        ({"precision": "fp8"}, 80, ["fp8 needs sm89 or newer, and the GPU is sm80"]),
        ({"dtype": torch.float32, "head_dim": 1, "value_dim": 576, "options": frozenset({"sinks"})}, 80, []),
        ({"dtype": torch.float64}, 90, ["torch.float64 is not supported"]),
        ({"q_len": 2**30 + 1}, 90, ["a length of 1073741825 is over the limit of 1073741824"]),
    ],
)
def test_reasons(changes, arch, reasons):
    call = dense_call(*random_qkv("cpu", 4, 4)[:2], "exact")
    assert refusals(dataclasses.replace(call, **changes), card(arch)) == reasons


@pytest.mark.parametrize(
    ("role", "dtype", "arch", "reasons"),
    [
        ("k", torch.float32, 80, []),
        ("v", torch.float16, 89, []),
        ("v", torch.float16, 86, ["v's FP8 form needs sm89 or newer, and the GPU is sm86"]),
        ("q", torch.float64, 90, ["torch.float64 is not supported"]),
    ],
)
def test_staging_reasons(role, dtype, arch, reasons):
    staging = Staging(role, torch.device("cuda", 0), dtype, 1, 1, 4, 6, None, 2, False, "auto")
    assert staging_refusals(staging, card(arch)) == reasons


def test_a_refused_call_raises_when_the_back_end_is_named(device):
    with pytest.raises(ValueError, match=r"triton refused: torch\.float64 is not supported"):
        flash(*random_qkv(device, 4, 4, dtype=torch.float64), backend="triton")


def test_the_cache_and_the_rotary_refuse_fp64(device):
    q, k, v = random_qkv(device, 1, 4, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"triton refused: torch\.float64 is not supported"):
        kvcache(q, k, v, torch.ones(1, dtype=torch.int32, device=device), backend="triton")
    with pytest.raises(ValueError, match=r"triton refused: torch\.float64 is not supported"):
        rotary(q, k[0, 0, :, :32], v[0, 0, :, :32], backend="triton")


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        flash(*random_qkv("cpu", 4, 4), backend="triton")


PROGRAM = """
import sys
{sabotage}
import torch, torch_attn_ops
assert sys.modules.get("triton") is None
q = torch.ones(1, 1, 4, 64, dtype=torch.bfloat16)
assert torch.equal(torch_attn_ops.flash(q, q, q, backend="torch"), q)
try:
    torch_attn_ops.flash(q, q, q, backend="triton")
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ("sys.modules['triton'] = None", "Triton is not installed"),
        ("sys.path.insert(0, sys.argv[1])", "Triton does not work: OSError: libtriton.so is truncated"),
        ("", "Triton's interpreter computes bf16 and FP8 wrongly"),
    ],
    ids=["missing", "broken", "unrepaired interpreter"],
)
def test_an_unusable_triton_is_a_refusal(tmp_path, sabotage, reason):
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so is truncated')")
    command = [sys.executable, "-c", PROGRAM.format(sabotage=sabotage), tmp_path]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    assert reason in subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1], text=True)


def test_more_programs_than_a_grid_holds_are_refused():
    from torch_attn_ops.backends.triton.launch import launch

    with pytest.raises(ValueError, match="2147483648 tiles, over Triton's limit"):
        launch(None, card(90), 2**31)
