import dataclasses
import re
from pathlib import Path

import pytest
import torch

from torch_attn_ops.backends import torch as torch_backend
from torch_attn_ops.cli import contenders, decode, decode_rows
from torch_attn_ops.cli.decode_rows import ROWS

from .cli import report, run
from .conftest import HAS_GPU, HAS_TRITON

QUICK = ("--rounds", 2, "--seconds", 0)
ON_CPU = (*QUICK, "--device", "cpu")


@pytest.fixture(autouse=True)
def small_rows(monkeypatch):
    """The same options on fewer sequences, heads and tokens. Each row's two workloads shrink alike."""

    def shrunk(workload):
        sequences = tuple((min(count, 2), 70 if length > 1024 else 33) for count, length in workload.sequences)
        heads = {"heads": 4, "kv_heads": min(workload.kv_heads, 2)}
        return dataclasses.replace(workload, sequences=sequences, queries=min(workload.queries, 20), **heads)

    for name, row in ROWS.items():
        baseline = row.baseline_workload and shrunk(row.baseline_workload)
        monkeypatch.setitem(
            ROWS, name, dataclasses.replace(row, workload=shrunk(row.workload), baseline_workload=baseline)
        )
    monkeypatch.setattr(decode, "COPIED_BYTES", {"cpu": 1 << 20, "cuda": 1 << 20})
    monkeypatch.setattr(decode, "MOST_COPIES", 3)


@pytest.fixture
def sdpa_for_cudnn(monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "sdpa_cudnn", contenders.CONTENDERS["sdpa_math"])


@pytest.mark.usefixtures("sdpa_for_cudnn")
def test_every_row_is_right_and_its_figures_follow_from_the_times():
    names = [name for name in ROWS if name != "triton" or (HAS_TRITON and not HAS_GPU)]
    found = report("bench", "--decode", ",".join(names), *ON_CPU)
    assert (found["shapes"], found["cases"], list(found["decode"])) == ({}, {}, names)
    assert found["copy_gb_per_second"] > 0
    for name, outcome in found["decode"].items():
        assert outcome["faults"] == {}
        case, baseline = outcome["results"].values()
        assert case["backend"] == ("triton" if name == "triton" else "torch")
        assert 0 < case["error"] < 0.004, name
        tokens = sum(count * length for count, length in outcome["workload"]["sequences"])
        token_bytes = {"qv": 1152, "fp8_cache": 512}.get(name, 1024)
        assert case["gb_per_second"] * 1e9 * case["seconds"] == pytest.approx(tokens * token_bytes)
        if baseline["contender"] == "copy":
            assert baseline["gb_per_second"] * 1e9 * baseline["seconds"] == pytest.approx(2 << 20)
            assert outcome["speedup"] == pytest.approx(case["gb_per_second"] / baseline["gb_per_second"])
        else:
            assert 0 < baseline["error"] < 0.004, name
            assert outcome["speedup"] == pytest.approx(baseline["seconds"] / case["seconds"])


@pytest.mark.gpu
def test_on_a_gpu_replayed_calls_are_right_beside_cudnn():
    for name, outcome in report("bench", "--decode", "1x2k,append", *QUICK)["decode"].items():
        assert outcome["faults"] == {}
        assert all(0 < side["error"] < 0.004 for side in outcome["results"].values()), name


@pytest.mark.parametrize("slow", [True, False], ids=["grouped is slow", "folded is slow"])
def test_cudnn_gets_the_faster_form_of_the_call(monkeypatch, slow):
    clock = [0.0]

    def lopsided(problem):
        entry = contenders.CONTENDERS["sdpa_math"](problem)

        def call():
            clock[0] += 10 if (problem.q.shape[1] == 1) == slow else 1
            return entry.call()

        return entry._replace(call=call)

    def tick():
        clock[0] += 0.5
        return clock[0]

    monkeypatch.setitem(contenders.CONTENDERS, "sdpa_cudnn", lopsided)
    monkeypatch.setattr("time.perf_counter", tick)
    baseline = report("bench", "--decode", "16x4k", *ON_CPU)["decode"]["16x4k"]["results"]["baseline"]
    assert (baseline["contender"], baseline["seconds"]) == ("cudnn_folded" if slow else "sdpa_cudnn", 1.5)
    assert baseline["error"] < 0.004


def test_a_back_end_that_neglects_an_argument_shows(monkeypatch):
    def careless(call, device, tensors, out, lse):
        changes = {"k": None, "v": None, "k_descale": None}
        if tensors.page_table is not None:
            changes["page_table"] = tensors.page_table.flip(0)
        use_cache(dataclasses.replace(call, is_causal=False), device, tensors._replace(**changes), out, lse)

    use_cache = torch_backend.use_cache
    monkeypatch.setattr(torch_backend, "use_cache", careless)
    found = report("bench", "--decode", "append,pages_16,fp8_cache,speculative", *ON_CPU)["decode"]
    assert found.pop("append")["faults"] == {"case": "its output is not finite"}
    for name, outcome in found.items():
        assert outcome["results"]["case"]["error"] > 0.05 > outcome["results"]["baseline"]["error"], name


def test_what_cannot_run_is_reported_in_80_columns_and_stops_nothing(monkeypatch):
    huge = decode_rows.Workload(((1, 2**45),))
    monkeypatch.setitem(ROWS, "1x128k", decode_rows.Row(huge, "kvcache"))
    output = run("bench", "--decode", "1x2k,1x128k,skewed,speculative", *ON_CPU).stdout
    assert "1x2k's baseline: " in output
    assert re.search(r"1x128k: .*memory", output, re.S)
    assert re.search(r"^skewed +kvcache +torch +[\d.]+ +[\d.]+ +[\d.]+% +[\d.]+x +0.75x *$", output, re.M)
    assert re.search(r"^  against +copy +[\d.]+ +[\d.]+ *$", output, re.M)
    assert max(map(len, output.splitlines())) <= 80


def test_a_run_in_which_no_row_ran_fails():
    assert "cuda refused" in run("bench", "--decode", "qv", *ON_CPU, "--backend", "cuda", status=1).stdout


def test_float32_has_no_fp8_cache_but_runs_the_rest():
    found = report("bench", "--decode", "fp8_cache,pages_1", *ON_CPU, "--dtype", "float32")["decode"]
    assert str(torch.float32) in found["fp8_cache"]["faults"]["case"]
    assert found["pages_1"]["results"]["case"]["error"] < 1e-5


def test_rows_and_targets_are_those_in_the_manual():
    manual = (
        (Path(__file__).parent.parent / "docs" / "bench-cases.md")
        .read_text(encoding="utf-8")
        .partition("## Decoding")[2]
    )
    lines = re.findall(r"^\| (`.*?) \|.*\| ?([\d.]*) \|$", manual, re.M)
    listed = {name: float(target) if target else None for names, target in lines for name in names.split("`")[1::2]}
    assert listed == {name: row.target for name, row in ROWS.items()}
