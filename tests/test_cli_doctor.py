import re

import pytest
import torch

from torch_attn_ops.backends import torch as torch_backend
from torch_attn_ops.backends import triton
from torch_attn_ops.cli import trials

from .cli import run, run_process
from .conftest import BACKENDS, HAS_GPU, HAS_HOPPER, HAS_TRITON, is_offered


def verdicts(output, backend):
    """For the first device: the GPU, if there is one."""
    return re.findall(rf"{backend} back end, (?:exact|int8|int8_fp8|fp8): (works|refused|not working)", output)[:4]


def test_doctor_runs_each_back_end_or_says_why_not(tmp_path):
    folder = tmp_path / "[red] cache"
    output = run_process("doctor", TORCH_ATTN_OPS_CACHE=folder)
    assert re.search(r"NVRTC: version [\d.]+ loads and compiles", output)
    assert f"torch: {torch.__version__}" in output
    assert f"kernel cache: {folder}, writable" in output
    assert ("Triton's cache: " in output) == HAS_TRITON
    for backend in ("cuda", "triton", "torch"):
        works = backend == "torch" or (HAS_GPU and backend in BACKENDS)
        assert verdicts(output, backend)[:2] == ["works" if works else "refused"] * 2
    for backend in set(BACKENDS) - {"torch"} if HAS_GPU else ():
        found = dict(re.findall(rf"{backend} back end, (.+?): (works|refused)", output.partition("\ncpu: ")[0]))
        for name in trials.FORWARDS | trials.OTHERS:
            is_served = is_offered(name) and ("backward" not in name or backend == "triton" or HAS_HOPPER)
            assert found[name] == ("works" if is_served else "refused"), (backend, name)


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
    assert verdicts(output, "torch") == ["works"] * 2 + ["works" if is_offered("fp8") else "refused"] * 2


def test_doctor_fails_on_a_wrong_result_a_crash_and_a_bad_setting(monkeypatch):
    forward = torch_backend.forward

    def faulty(call, device, tensors, out, *rest):
        if call.precision == "int8":
            raise RuntimeError("an illegal instruction")
        forward(call, device, tensors, out, *rest)
        out.mul_(1.01 if call.precision == "exact" else torch.nan)

    monkeypatch.setattr(torch_backend, "forward", faulty)
    monkeypatch.setenv("TORCH_ATTN_OPS_BACKEND", "quick")
    output = run("doctor", "--backend", "torch", status=1).stdout
    assert "torch back end, exact: not working: its result at head size 64 is wrong by" in output
    assert "torch back end, int8: not working: RuntimeError: an illegal instruction" in output
    assert "torch back end, int8_fp8: not working: its result at head size 64 is wrong by nan" in output
    assert "default back end: not working: TORCH_ATTN_OPS_BACKEND is 'quick'" in output


@pytest.fixture
def kernels(monkeypatch):
    """Triton serves everything, and the torch back end does its work."""
    monkeypatch.setattr(triton, "device_fault", lambda device: None)
    for name in "forward", "stage", "use_cache", "turn", "backward":
        monkeypatch.setattr(triton, name, getattr(torch_backend, name))
    torch.backends.cudnn.version()  # whose first call counts the GPUs
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.usefixtures("kernels")
def test_doctor_holds_every_family_of_kernels_to_the_torch_back_end(monkeypatch):
    def spoil(name, harm):
        def spoilt(*args):
            getattr(torch_backend, name)(*args)
            harm(*args)

        monkeypatch.setattr(triton, name, spoilt)

    def findings(verdict, status):
        output = run("doctor", "--backend", "triton", status=status).stdout
        return dict(re.findall(rf"triton back end, (.+?): {verdict}(.*)", output))

    assert list(findings("works", 0)) == [*trials.FORWARDS, *trials.OTHERS]

    def is_faulty(call):
        return (call.precision, call.head_dim) == ("int8", 256) or "attn_mask" in call.options

    spoil("forward", lambda call, card, tensors, out, *_: is_faulty(call) and out[:, :, -50:].zero_())
    spoil("stage", lambda staging, card, sources, form: staging.role == "v" and form.scale.mul_(2))
    spoil("use_cache", lambda call, card, tensors, out, lse: (tensors.v_cache[0] if call.new_len else out).zero_())
    spoil("turn", lambda rotary, card, tensors, out: out[..., 0].neg_())
    spoil("backward", lambda call, card, tensors, results, gradients: gradients.k.mul_(1.01))
    wrong = findings("not working: its ", 1)
    assert {name: text.partition(" is wrong")[0] for name, text in wrong.items()} == {
        "int8": "result at head size 256",
        **dict.fromkeys(["mask", "staged int8_fp8", "FP8 cache", "rotary"], "result"),
        **dict.fromkeys(["paged decoding", "prefill on a cache"], "change to the cache"),
        "exact backward": "dk",
    }
