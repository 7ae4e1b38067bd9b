import re

import torch

from torch_attn_ops.backends import torch as torch_backend

from .cli import run, run_process
from .conftest import BACKENDS, HAS_GPU


def verdicts(output, backend):
    """For the first device: the GPU, if there is one."""
    return re.findall(rf"{backend} back end, (?:exact|int8|int8_fp8|fp8): (works|refused|not working)", output)[:4]


def test_doctor_runs_each_back_end_or_says_why_not(tmp_path):
    folder = tmp_path / "[red] cache"
    output = run_process("doctor", TORCH_ATTN_OPS_CACHE=folder)
    assert f"torch: {torch.__version__}" in output
    assert f"kernel cache: {folder}, writable" in output
    for backend in ("cuda", "triton", "torch"):
        works = backend == "torch" or (HAS_GPU and backend in BACKENDS)
        assert verdicts(output, backend)[:2] == ["works" if works else "refused"] * 2


def test_doctor_gives_the_true_reasons_on_a_broken_set_up(tmp_path):
    (tmp_path / "triton.py").write_text("raise ImportError('this triton is damaged')")
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / "__init__.py").touch()
    (tmp_path / "cuda" / "bindings.py").write_text("raise ImportError('this cuda is damaged')")
    (tmp_path / "file").touch()
    output = run_process("doctor", PYTHONPATH=tmp_path, TORCH_ATTN_OPS_CACHE=tmp_path / "file" / "cache")
    assert re.search("NVRTC: not working: .*this cuda is damaged", output)
    assert re.search("Triton: not working: .*this triton is damaged", output)
    assert re.search("kernel cache: .*, not writable", output)
    assert verdicts(output, "cuda") == verdicts(output, "triton") == ["refused"] * 4
    assert verdicts(output, "torch") == ["works"] * 4


def test_doctor_fails_on_a_wrong_result_a_crash_and_a_bad_setting(monkeypatch):
    forward = torch_backend.forward

    def faulty(call, device, tensors, out, *rest):
        if call.precision == "int8":
            raise RuntimeError("an illegal instruction")
        forward(call, device, tensors, out, *rest)
        out.mul_(1.01 if call.precision == "exact" else torch.nan)

    monkeypatch.setattr(torch_backend, "forward", faulty)
    monkeypatch.setenv("TORCH_ATTN_OPS_BACKEND", "quick")
    output = run("doctor", status=1).stdout
    assert "torch back end, exact: not working: its result is wrong by" in output
    assert "torch back end, int8: not working: RuntimeError: an illegal instruction" in output
    assert "torch back end, int8_fp8: not working: its result is wrong by nan" in output
    assert "default back end: not working: TORCH_ATTN_OPS_BACKEND is 'quick'" in output
