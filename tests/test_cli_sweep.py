import pytest
import torch

from torch_attn_ops.cli import sweep
from torch_attn_ops.cli.measure import Comparison, Result
from torch_attn_ops.cli.shapes import parse

from .cli import report, run

QUICK = ("bench", "--sweep", "--device", "cpu", "--rounds", 1, "--seconds", 0)


def point(label, chosen, exact, int8, int8_fp8):
    """From each precision's speed against SDPA."""
    speeds = {"sdpa": 1, "flash": exact, "sage_int8": int8, "sage_int8_fp8": int8_fp8}
    speeds["sage"] = speeds[sweep.PINNED[chosen]]
    results = {name: Result("cuda", chosen, 1 / speed, 0, speed, 0, None) for name, speed in speeds.items()}
    return label, Comparison(parse(label), "sdpa", results, {})


def test_the_points_cover_the_documented_ranges():
    points = sweep.shapes(torch.device("cuda"))
    assert len(set(points)) == len(points) == 248
    for dim in 64, 96, 128, 256:
        for is_causal in False, True:
            alike = [x for x in points if (x.head_dim, x.is_causal, x.q_len) == (dim, is_causal, x.k_len)]
            assert {256, 65537, 131072} <= {x.q_len for x in alike}
            assert {1, 64} <= {x.heads for x in alike}


def test_the_summary_finds_slow_points_and_applies_the_margin():
    points = [
        point("1,1,1,64", "exact", 1.0, 1.04, 1.04),
        point("1,1,2,64", "exact", 0.8, 1.0, 1.04),
        point("1,1,3,64", "int8_fp8", 1.0, 1.04, 1.08),
        point("1,1,4,128", "int8", 1.0, 0.5, 0.4),
    ]
    summary = sweep.summarize(dict(points))
    assert summary.slow == ["1,1,4,128", "1,1,2,64"]
    assert summary.missed == {"1,1,2,64": "int8", "1,1,4,128": "exact"}
    assert summary.head_sizes[64] == sweep.HeadSize(3, 0.8, pytest.approx((0.8 * 1.08) ** (1 / 3)))


def test_the_report_has_each_point_with_its_times_errors_and_choice():
    found = report(*QUICK)
    assert (found["shapes"], list(found["sweep"]["head_sizes"])) == ({}, ["64", "96", "128", "256"])
    assert len(found["sweep"]["points"]) == 8
    for each in found["sweep"]["points"].values():
        results = each["results"]
        assert (each["shape"]["q_len"], each["baseline"], list(results)) == (256, "sdpa", sweep.CONTENDERS)
        assert [result["precision"] for result in results.values()] == [None, "exact", "int8", "int8_fp8", "exact"]
        assert all(result["seconds"] > 0 and 0 < result["error"] < 0.05 for result in results.values())


def test_a_sweep_on_which_nothing_runs_says_why():
    assert "flash on 1,1,256,64:" in run(*QUICK, "-c", "flash", "--backend", "cuda", status=1).stdout
