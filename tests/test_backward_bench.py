import dataclasses
import math
import re
from pathlib import Path

import pytest
import torch

from torch_attn_ops.backends import torch as torch_backend
from torch_attn_ops.cli import backward, backward_rows, contenders, timing
from torch_attn_ops.cli.backward_rows import ROWS, SERIES, VARIANTS

from .cli import report, run

QUICK = ("--rounds", 2, "--seconds", 0)
ON_CPU = (*QUICK, "--device", "cpu")


def resize(monkeypatch, tokens, memory_tokens):
    def shrunk(shape, tokens):
        heads = {"heads": 2 * shape.heads // shape.kv_heads, "kv_heads": 2}
        return dataclasses.replace(shape, batch=min(shape.batch, 2), q_len=tokens, k_len=tokens, **heads)

    for name, row in ROWS.items():
        monkeypatch.setitem(ROWS, name, dataclasses.replace(row, shape=shrunk(row.shape, tokens)))
    monkeypatch.setattr(backward, "MEMORY_SHAPES", [shrunk(backward.MEMORY_SHAPES[0], n) for n in memory_tokens])


@pytest.fixture
def small_rows(monkeypatch):
    resize(monkeypatch, 70, [8, 80])


@pytest.fixture
def sdpa_for_cudnn(monkeypatch, small_rows):
    monkeypatch.setitem(contenders.CONTENDERS, "sdpa_cudnn", contenders.CONTENDERS["sdpa_flash"])


def watch(monkeypatch, name, after):
    """Calls `after` with the arguments of each call of the torch back end's function."""
    serve = getattr(torch_backend, name)

    def watched(*arguments):
        serve(*arguments)
        after(*arguments)

    monkeypatch.setattr(torch_backend, name, watched)


@pytest.mark.usefixtures("sdpa_for_cudnn")
def test_rows_are_right_and_their_figures_follow_from_the_times():
    found = report("bench", "--backward", "flash,gpt2k_det,fp8,sage,d256", *ON_CPU)
    assert (found["shapes"], found["backward_memory"]) == ({}, None)
    assert list(found["backward"]) == ["train8k", "dit16k", "gpt2k", "gpt2k_det", "fp8", "sage", "d256"]
    for name, outcome in found["backward"].items():
        assert outcome["faults"] == {}
        case, baseline = outcome["results"].values()
        assert case["backend"] == "torch"
        least, most = (0.01, 0.12) if name == "fp8" else (0, 0.006)
        assert all(least < error < most for error in case["errors"].values()), name
        assert all(0 < baseline["errors"][gradient] < 0.006 for gradient in ("dq", "dk", "dv")), name
        work = 3.5 if name in ("fp8", "sage") else 2.5
        assert case["tflops"] * 1e12 * case["seconds"] == pytest.approx(work * ROWS[name].shape.flops)
        assert outcome["speedup"] == pytest.approx(baseline["seconds"] / case["seconds"])
    mean = math.prod(found["backward"][name]["speedup"] for name in ("train8k", "dit16k", "gpt2k")) ** (1 / 3)
    assert found["backward_means"] == {"flash": {"speedup": pytest.approx(mean), "target": 1.22}}


@pytest.mark.usefixtures("sdpa_for_cudnn")
@pytest.mark.parametrize(("name", "deterministic"), [("gpt2k", False), ("gpt2k_det", True), ("fp8", False)])
def test_a_row_times_the_passes_that_it_names(monkeypatch, name, deterministic):
    forwards, backwards = [], []
    watch(monkeypatch, "forward", lambda call, *rest: forwards.append(call))
    watch(monkeypatch, "backward", lambda call, *rest: backwards.append(call.deterministic))
    run("bench", "--backward", name, *ON_CPU)
    assert backwards == [deterministic] * 5
    assert len(forwards) == (5 if name == "fp8" else 1)


@pytest.mark.usefixtures("sdpa_for_cudnn")
@pytest.mark.parametrize("spoilt", ["q", "k", "v"])
def test_a_wrong_gradient_shows(monkeypatch, spoilt):
    watch(monkeypatch, "backward", lambda *arguments: getattr(arguments[-1], spoilt).mul_(1.5))
    errors = report("bench", "--backward", "train8k", *ON_CPU)["backward"]["train8k"]["results"]["case"]["errors"]
    assert errors == pytest.approx({"dq": 0, "dk": 0, "dv": 0} | {f"d{spoilt}": 0.5}, abs=0.006)


@pytest.mark.usefixtures("sdpa_for_cudnn")
def test_a_nan_outside_the_sample_fails_its_row_alone(monkeypatch):
    def spoil(call, device, tensors, results, gradients):
        if call.deterministic:
            gradients.k[0, 0, 0, 0] = torch.nan

    watch(monkeypatch, "backward", spoil)
    found = report("bench", "--backward", "gpt2k,gpt2k_det", *ON_CPU)["backward"]
    assert [outcome["faults"] for outcome in found.values()] == [{}, {"case": "its gradients are not finite"}]


@pytest.mark.usefixtures("sdpa_for_cudnn")
def test_what_cannot_run_is_reported_in_80_columns_and_stops_nothing(monkeypatch):
    huge = dataclasses.replace(ROWS["d256"].shape, q_len=2**45)
    monkeypatch.setitem(ROWS, "d256", dataclasses.replace(ROWS["d256"], shape=huge))
    refused = backward_rows.Variant("flash", backend="cuda")
    monkeypatch.setitem(ROWS, "gpt2k_det", dataclasses.replace(ROWS["gpt2k_det"], variant=refused))
    output = run("bench", "--backward", "d256,deterministic,flash,fp8,memory", *ON_CPU).stdout
    assert re.search(r"d256: .*allocate.*gpt2k_det: .*cuda\s+refused.*memory: .*only on a GPU", output, re.S)
    assert re.search(r"^gpt2k +flash +torch +[\d.]+ +[\d.]+ +[\d.]+% +[\d.]+x +0.95x *$", output, re.M)
    assert re.search(r"^Forward plus backward.*^fp8 ", output, re.M | re.S)
    assert re.findall(r"^(\w+) +[\d.]+x +([\d.]+)x *$", output, re.M) == [("flash", "1.22")]
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.usefixtures("small_rows")
def test_a_row_needs_no_baseline_but_a_run_needs_a_row():
    outcome = report("bench", "--backward", "gpt2k", *ON_CPU)["backward"]["gpt2k"]
    assert (list(outcome["results"]), list(outcome["faults"]), outcome["speedup"]) == (["case"], ["baseline"], None)
    assert "cuda refused" in run("bench", "--backward", "gpt2k,memory", *ON_CPU, "--backend", "cuda", status=1).stdout
    assert "--backward has 'gpt'" in run("bench", "--backward", "gpt", status=2).stderr


@pytest.mark.usefixtures("small_rows")
def test_memory_is_in_sizes_of_q_at_each_length(monkeypatch):
    monkeypatch.setattr(backward, "MEMORY_GAUGES", {"cpu"})
    monkeypatch.setattr(timing, "peak_memory", lambda call: sum(gradient.nbytes for gradient in call()))
    monkeypatch.setitem(VARIANTS, "triton", backward_rows.Variant("flash", backend="cuda"))
    found = report("bench", "--backward", "memory", *ON_CPU)["backward_memory"]
    peaks = [{"tokens": n, "backend": "torch", "bytes": 3 * n * 2 * 128 * 2, "memory": 3} for n in (8, 80)]
    assert found["results"] == dict.fromkeys(["flash", "deterministic", "fp8", "sage"], peaks)
    assert list(found["faults"]) == ["triton"]


@pytest.mark.gpu
def test_on_a_gpu_gradients_are_right_beside_cudnn_and_memory_counts_them(monkeypatch):
    resize(monkeypatch, 512, [1024])
    monkeypatch.setattr(backward, "VARIANTS", {"flash": VARIANTS["flash"]})
    found = report("bench", "--backward", "dit16k,memory", *QUICK)
    assert found["backward"]["dit16k"]["faults"] == {}
    for side in found["backward"]["dit16k"]["results"].values():
        assert all(0 < error < 0.006 for error in side["errors"].values())
    assert found["backward_memory"]["results"]["flash"][0]["memory"] >= 3


def test_rows_and_targets_are_those_in_the_manual():
    manual = (Path(__file__).parent.parent / "docs" / "bench-cases.md").read_text(encoding="utf-8")
    lines = re.findall(r"^\| (`.*?) \|.*\| ?([\d.]*) \|$", manual.partition("## Backward")[2].split("##")[0], re.M)
    listed = {name: float(target) if target else None for names, target in lines for name in names.split("`")[1::2]}
    assert listed == {name: row.target for name, row in (ROWS | SERIES).items()}
