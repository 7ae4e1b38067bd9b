import re

import pytest

from .cli import run, run_process
from .conftest import HAS_CUDA

ROW = re.compile(r"^(\S.*?) +(cuda|triton|torch|) +(exact|int8|int8_fp8) +([\d.]+)% +([\d.]+)% +([\d.]+) *$", re.M)


def rows(output):
    return {name: (backend, precision, *map(float, rest)) for name, backend, precision, *rest in ROW.findall(output)}


def test_demo_shows_int8_on_a_cpu_that_has_no_compiler(tmp_path):
    found = rows(run_process("demo", "--device", "cpu", CXX=tmp_path / "none", PATH=tmp_path))
    assert found.pop("eager, with SDPA")[2] == 0
    assert list(found) == ["eager", "compiled (aot_eager)", "exported"]
    for backend, precision, attention_error, block_error, milliseconds in found.values():
        assert (backend, precision) == ("torch", "int8")
        assert 0.3 < attention_error < 2
        assert block_error < attention_error
        assert milliseconds > 0


@pytest.mark.gpu
def test_demo_runs_the_kernels_in_every_way_on_a_gpu():
    found = rows(run_process("demo"))
    del found["eager, with SDPA"]
    assert list(found) == ["eager", "compiled (inductor)", "exported", "captured"]
    for backend, precision, attention_error, _, _ in found.values():
        assert backend == ("cuda" if HAS_CUDA else "triton")
        assert precision != "exact" or not HAS_CUDA
        assert attention_error < (5 if precision == "int8_fp8" else 2)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--tokens", "0"], "tokens"),
        (["--tokens", "9" * 25], "tokens"),
        (["--device", ""], "must be cpu"),
        (["--device", "[gpu]"], "'[gpu]'"),
        (["--device", "cuda:99"], "torch sees"),
    ],
)
def test_bad_arguments(arguments, named):
    assert named in run("demo", *arguments, status=2).stderr


def test_a_back_end_that_refuses_gives_its_reason(monkeypatch):
    monkeypatch.setenv("TORCH_ATTN_OPS_BACKEND", "cuda")
    assert "cuda refused" in run("demo", "--device", "cpu", status=1).stderr


def test_a_torch_compiler_that_has_no_disk_is_named(monkeypatch):
    def compile_without_a_disk(*args, **kwargs):
        raise FileNotFoundError("No usable temporary directory")

    monkeypatch.setattr("torch.compile", compile_without_a_disk)
    assert "No usable temporary directory" in run("demo", "--device", "cpu", status=1).stderr
