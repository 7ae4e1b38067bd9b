"""Real calls, and `doctor`, in new processes on a broken machine."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from torch_attn_ops.jit import cache

from .breakage import DAMAGE
from .conftest import BACKENDS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(len(BACKENDS) < 3, reason="needs both kinds of kernel")]

PROGRAM = """
import resource, torch
from tests.cases import assert_right, random_qkv
from torch_attn_ops import explain, flash
from torch_attn_ops.cli.doctor import doctor

q, k, v = random_qkv("cuda", 300, 500, 64, heads=2)
{sabotage}
doctor("torch")  # which compiles only the probe's kernel
for backend in "auto", "cuda", "triton":
    try:
        served_by = explain(flash, q, k, v, backend=backend).backend
    except ValueError as refusal:
        print(refusal)
        continue
    assert_right(flash(q, k, v, backend=backend), None, q, k, v, "exact")
    print(f"{{backend}} is right on {{served_by}}")
"""
ALL_SERVE = {"auto": "cuda", "cuda": "cuda", "triton": "triton"}
WITHOUT_TRITON = {"auto": "cuda", "cuda": "cuda"}


def in_new_process(folder, sabotage="", **variables):
    """The back end that served each request rightly, and all that was printed."""
    variables |= {cache.FOLDER_VARIABLE: str(folder / "ours"), "TRITON_CACHE_DIR": str(folder / "triton")}
    command = [sys.executable, "-c", PROGRAM.format(sabotage=sabotage)]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(re.findall(r"(\w+) is right on (\w+)", done.stdout)), done.stdout


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    served, output = in_new_process(folder)
    assert served == ALL_SERVE, output
    return folder


@pytest.fixture
def warm(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "warm")


def test_damaged_caches_are_reported_and_mended(warm):
    entries, libraries, cubins = (list(warm.glob(name)) for name in ("ours/*", "triton/*/*.so", "triton/*/*.cubin"))
    assert all([entries, libraries, cubins])
    for path in entries + libraries:
        DAMAGE["truncated"](path)
    for path in cubins:
        DAMAGE["flipped bit"](path)
    damaged = {path: path.read_bytes() for path in entries + libraries + cubins}
    served, output = in_new_process(warm)
    assert served == ALL_SERVE, output
    assert f"{len(entries)} of {len(entries)} entries will not be used" in output
    assert [path for path, contents in damaged.items() if path.read_bytes() == contents] == []


def test_caches_that_cannot_be_written_cost_no_back_end(tmp_path):
    for name in "ours", "triton":
        (tmp_path / name).touch()
    served, output = in_new_process(tmp_path)
    assert served == ALL_SERVE, output
    assert re.search("kernel cache: .*, not writable.*\n.*Triton's cache: .*, not writable", output)


def test_the_cuda_kernels_need_no_disk_at_all(tmp_path):
    served, output = in_new_process(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))")
    assert served == WITHOUT_TRITON, output
    assert re.search("kernel cache: .*, not writable.*File too large", output)
    assert re.search("triton refused: .*temporary folder", output)


def test_the_cuda_kernels_need_no_c_compiler(warm):
    shutil.rmtree(warm / "triton")
    served, output = in_new_process(warm, CC="no-such-compiler")
    assert served == WITHOUT_TRITON, output
    assert re.search("triton refused: Triton does not work: .*compiler", output)


def test_without_room_a_named_triton_runs_from_its_cache_and_no_other_call_risks_it(warm):
    sabotage = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); print(explain(flash, *[q.float()] * 3))"
    served, output = in_new_process(warm, sabotage)
    assert served == ALL_SERVE, output
    assert re.search("torch back end(.*\n)*.*triton refused: .*temporary folder", output), output
    assert re.search("Triton: .*only when named", output), output


def test_a_warm_cache_does_not_hide_an_nvrtc_that_cannot_compile(warm):
    sabotage = """from cuda.bindings import nvrtc
import torch_attn_ops
torch_attn_ops.jit.nvrtc._builtins = lambda: "no-such-builtins"
nvrtc.nvrtcCompileProgram = lambda *_: (nvrtc.nvrtcResult.NVRTC_ERROR_BUILTIN_OPERATION_FAILURE,)"""
    served, output = in_new_process(warm, sabotage)
    assert served == {"auto": "triton", "triton": "triton"}, output
    for subject in "NVRTC: not working", "NVRTC kernels", "cuda refused":
        assert re.search(f"{subject}: .*BUILTIN_OPERATION_FAILURE", output), output
