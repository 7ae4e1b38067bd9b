import dataclasses
import re
from pathlib import Path

import pytest
import torch

from torch_attn_ops.backends import torch as torch_backend
from torch_attn_ops.cli import cases, shapes
from torch_attn_ops.cli.contenders import Problem

from .cli import report, run
from .conftest import HAS_FP8

QUICK = ("--rounds", 1, "--seconds", 0, "--backend", "torch")
LENGTHS = (20, 150, 1, 70)


@pytest.fixture
def small_cases(monkeypatch):
    """The same options on fewer heads and tokens, against an SDPA that runs everywhere."""
    for name, case in cases.CASES.items():
        tokens, heads = (1500, 1) if name == "window" else (160, 4)
        shape = dataclasses.replace(case.shape, heads=heads, kv_heads=-(-heads // 2), q_len=tokens, k_len=tokens)
        changes = {"baseline": case.baseline and "sdpa_math", "lengths": case.lengths and LENGTHS}
        monkeypatch.setitem(cases.CASES, name, dataclasses.replace(case, shape=shape, **changes))


@pytest.mark.usefixtures("small_cases")
def test_every_case_is_right_and_its_speed_follows_from_the_times():
    found = report("bench", "--cases", "all", *QUICK)
    assert (found["shapes"], list(found["cases"])) == ({}, list(cases.CASES))
    for name, outcome in found["cases"].items():
        if name == "v_offset" and not HAS_FP8:
            assert "needs sm89" in outcome["faults"]["case"]
            continue
        assert outcome["faults"] == {}
        case, baseline = outcome["results"].values()
        assert max(case["error"], baseline["error"]) < (0.01 if name == "v_offset" else 0.004), name
        work = sum(n * n - n * n // 2 for n in LENGTHS) / (160 * 80) if name == "packed" else 1
        assert outcome["speedup"] == pytest.approx(work * baseline["seconds"] / case["seconds"])


@pytest.mark.usefixtures("small_cases")
def test_a_back_end_that_ignores_an_option_shows_an_error(monkeypatch):
    def careless(call, device, tensors, *results):
        call = dataclasses.replace(call, window=(-1, -1), dropout_p=0.0)
        forward(call, device, tensors._replace(attn_mask=None, alibi_slopes=None, sinks=None, seed=None), *results)

    forward = torch_backend.forward
    monkeypatch.setattr(torch_backend, "forward", careless)
    names = "long_holes,scattered_holes,block_mask,window,alibi,dropout,sinks,dense_bias,key_bias"
    for name, outcome in report("bench", "--cases", names, *QUICK)["cases"].items():
        assert outcome["results"]["case"]["error"] > 0.02 > outcome["results"]["baseline"]["error"], name


@pytest.mark.usefixtures("small_cases")
@pytest.mark.needs_fp8
def test_the_table_fits_80_columns_and_gives_the_targets():
    output = run("bench", "--cases", "targets", *QUICK).stdout
    assert re.findall(r"^(\w+) .*% +[\d.]+x +[\d.]+x *$", output, re.M) == cases.GROUPS["targets"]
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.usefixtures("small_cases")
def test_a_side_that_cannot_run_gives_its_reason(monkeypatch):
    monkeypatch.setitem(cases.CASES, "d96", dataclasses.replace(cases.CASES["d96"], baseline="sdpa_cudnn"))
    outcome = report("bench", "--cases", "d96", "--device", "cpu", *QUICK)["cases"]["d96"]
    assert (outcome["speedup"], list(outcome["results"]), list(outcome["faults"])) == (None, ["case"], ["baseline"])
    assert "cuda refused" in run("bench", "--cases", "sinks", "--device", "cpu", "--backend", "cuda", status=1).stdout


def test_the_masks_and_lengths_are_as_the_manual_describes_them():
    def mask(name):
        q = torch.empty(()).expand(1, cases.CASES[name].shape.q_len, 1, 1)
        return cases.CASES[name].change(Problem(q, q, q, False, "auto")).options["attn_mask"]

    assert mask("long_holes").diff().sum() == 2 * 4
    assert mask("long_holes").float().mean() == pytest.approx(0.95, abs=0.001)
    assert not mask("scattered_holes").unfold(0, 128, 128).all(1).any()
    blocks = mask("block_mask").view(32, 512, 32, 512)
    assert torch.equal(blocks[:, 0, :, 0], blocks[:, -1, :, -1])
    assert blocks[:, 0, :, 0].sum() == 32 * 32 / 4
    lengths = cases.CASES["packed"].lengths
    assert (len(lengths), min(lengths), max(lengths)) == (32, 256, 8192)


def test_the_cases_are_those_in_the_manual():
    manual = (Path(__file__).parent.parent / "docs" / "bench-cases.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| (\S+) \|.*\| `?(\w*)`? ?\| ([\d.]*) ?\|$", manual, re.M)
    listed = {name: (op, shapes.parse(shape), base or None, float(goal or 0)) for name, op, shape, base, goal in rows}
    assert listed == {name: (c.contender, c.shape, c.baseline, c.target or 0) for name, c in cases.CASES.items()}
