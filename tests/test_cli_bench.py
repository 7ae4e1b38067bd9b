import itertools
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from torch_attn_ops.cli import shapes, sweep, timing

from .cli import report, run
from .conftest import ARCH

SMALL = "1,4/2,160,64,causal"
QUICK = ("--rounds", 2, "--seconds", 0)

PEER = """
from tests import oracle

def flash_attn_func(q, k, v, softmax_scale=None, causal=False):
    out, lse = oracle.attention(q, k, v, is_causal=causal, tensor_layout="NHD")
    return {result}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a module importable, as if a user had installed it."""
    names = []

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)
        names.append(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def test_report_is_consistent_and_errors_follow_the_precision(device):
    found = report("bench", SMALL, *QUICK, "-c", "sage_int8,flash,sage_out_int8", "-c", "sdpa_flash")
    assert (found["device"], found["versions"]["torch"]) == (str(device), torch.__version__)
    assert found["arch"] == (ARCH and f"sm{ARCH}")
    comparison = found["shapes"][SMALL]
    results = comparison["results"]
    assert (comparison["baseline"], comparison["faults"]) == ("sdpa_flash", {})
    assert [result["precision"] for result in results.values()] == ["int8", "exact", "int8", None]
    for result in results.values():
        assert result["speedup"] == pytest.approx(results["sdpa_flash"]["seconds"] / result["seconds"])
        assert result["tflops"] * 1e12 * result["seconds"] == pytest.approx(4 * 4 * 160 * 160 * 64 / 2)
        low, high = (0.004, 0.02) if result["precision"] == "int8" else (0, 0.004)
        assert low < result["error"] < high


@pytest.mark.gpu
def test_on_a_gpu_the_baseline_is_cudnn_and_memory_counts_the_output():
    (comparison,) = report("bench", SMALL, *QUICK, "-c", "flash,sage_out_exact,sdpa_cudnn")["shapes"].values()
    assert comparison["baseline"] == "sdpa_cudnn"
    assert comparison["results"]["flash"]["memory"] == pytest.approx(1, abs=0.1)
    assert comparison["results"]["sage_out_exact"]["memory"] == pytest.approx(0, abs=0.1)


def test_the_geometric_mean_covers_the_contenders_that_ran_on_every_shape():
    found = report("bench", SMALL, "1,2,96x40,24/40,causal", *QUICK, "--device", "cpu", "-c", "sdpa,flash,fp8,sage_out")
    first, second = (comparison["results"] for comparison in found["shapes"].values())
    ratios = [results["flash"]["seconds"] / results["fp8"]["seconds"] for results in (first, second)]
    assert found["geometric_mean"]["baseline"] == "flash"
    assert list(found["geometric_mean"]["speedups"]) == ["flash", "fp8", "sage_out"]
    assert found["geometric_mean"]["speedups"]["fp8"] == pytest.approx((ratios[0] * ratios[1]) ** 0.5)
    assert (second["fp8"]["precision"], 0.02 < second["fp8"]["error"] < 0.07) == ("fp8", True)
    assert second["fp8"]["tflops"] * 1e12 * second["fp8"]["seconds"] == pytest.approx(2 * 2 * 40 * 40 / 2 * (24 + 40))


def test_default_run_on_a_cpu_fits_80_columns_and_is_plotted(tmp_path):
    pytest.importorskip("matplotlib")
    output = run("bench", "--device", "cpu", *QUICK, "--plot", tmp_path / "speed.svg").stdout
    assert len(re.findall(r"^sage_int8_fp8 +torch int8_fp8 +[\d.]+ +[\d.]+ +[\d.]+x +[\d.]+% *$", output, re.M)) == 2
    assert max(map(len, output.splitlines())) <= 80
    assert "sage_int8_fp8" in (tmp_path / "speed.svg").read_text(encoding="utf-8")


def test_installed_peers_join_and_a_broken_or_wrong_one_shows(install):
    install("flash_attn_interface", PEER.format(result="out * 1.5, lse"))
    install("flash_attn", PEER.format(result="out * float('nan')"))
    install("sageattention", "raise ImportError('undefined symbol [abi]')")
    comparison = report("bench", SMALL, *QUICK, "--device", "cpu")["shapes"][SMALL]
    assert comparison["results"]["flash_attn_interface"]["error"] == pytest.approx(0.5)
    assert comparison["faults"] == {
        "sageattention": "ImportError: undefined symbol [abi]",
        "flash_attn": "its output is not finite",
    }


def test_a_contender_that_cannot_run_a_shape_does_not_stop_the_rest():
    uneven, huge = "1,2,96x40,64,causal", "99999,9999,999999,128"
    found = report("bench", uneven, huge, SMALL, *QUICK, "--device", "cpu", "-c", "sdpa_cudnn,sdpa,flash")["shapes"]
    assert "bottom-right" in found[uneven]["faults"]["sdpa"]
    assert found[uneven]["baseline"] == "flash"
    assert found[uneven]["results"]["flash"]["error"] < 0.004
    assert "memory" in found[huge]["faults"]["flash"]
    assert (list(found[SMALL]["results"]), list(found[SMALL]["faults"])) == (["sdpa", "flash"], ["sdpa_cudnn"])


def test_a_run_in_which_nothing_ran_fails():
    assert "cuda refused" in run("bench", SMALL, "--device", "cpu", "-c", "sage", "--backend", "cuda", status=1).stdout


def test_a_plot_of_shapes_that_all_failed_is_not_drawn(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sweep, "shapes", lambda device: [shapes.parse("1,1,8,8")])
    uneven, path = "1,1,8x16,8,causal", tmp_path / "speed.svg"
    result = run("bench", uneven, "--sweep", *QUICK, "--device", "cpu", "-c", "sdpa", "--plot", path, status=1)
    assert "no contender ran on any shape" in result.stderr
    assert not path.exists()


def test_overhead_leaves_the_users_cache_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ATTN_OPS_CACHE", str(tmp_path))
    (tmp_path / "kept").touch()
    found = report("bench", "--overhead", "-c", "sage")
    assert found["shapes"] == found["overhead"]["faults"] == {}
    assert list(found["overhead"]["host_seconds"]) == ["sdpa", "sage"]
    assert list(found["overhead"]["first_call_seconds"]) == ["empty_cache", "full_cache"]
    assert (tmp_path / "kept").exists()


def test_contenders_take_turns_in_changing_orders_and_get_the_median(monkeypatch):
    clock, order = [0.0], []
    durations = {name: itertools.cycle(cycle) for name, cycle in {"a": [1], "b": [2, 2, 2, 90], "c": [12]}.items()}

    def call(name):
        clock[0] += next(durations[name])
        order.append(name)

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    times = timing.time_calls({name: partial(call, name) for name in "abc"}, torch.device("cpu"), rounds=3, seconds=12)
    assert times == {"a": 1, "b": 2, "c": 12}
    assert "".join(order) == "aabbcc" + "aaaabbc" + "aaaacbb" + "caaaabb"


def test_named_shapes_are_those_in_the_manual():
    manual = (Path(__file__).parent.parent / "docs" / "cli.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"`(\w+)` \| (\d+,\S+)", manual.partition("### Cases")[0]))
    assert {name: shapes.parse(sizes) for name, sizes in listed.items()} == shapes.SHAPES
    assert listed == {name: str(shape) for name, shape in shapes.SHAPES.items()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[wan]"], "shape '[wan]' is neither one of wan480"),
        (["1,4,0,64"], "positive sizes"),
        ([f"1,1,{2**64},64"], "positive sizes"),
        (["1,4/3,64,64"], "do not divide"),
        (["-c", "sage,fast"], "--contenders has 'fast'"),
        (["--cases", "window,door"], "--cases has 'door'"),
        (["--decode", "64x8k,65x8k"], "--decode has '65x8k'"),
        (["--seconds", "nan"], "--seconds is nan"),
        (["--rounds", "0"], "rounds"),
        (["--dtype", "int8"], "bfloat16"),
        (["--plot", "speed.txt"], ".png"),
        (["--plot", "no such folder/speed.png"], "existing folder"),
        (["--overhead", "--plot", "speed.png"], "name some"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(arguments, message):
    result = run("bench", *arguments, status=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_a_missing_matplotlib_is_reported_before_any_timing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run("bench", "--plot", tmp_path / "speed.png", status=2)
    assert '".[plot]"' in result.stderr
    assert result.stdout == ""
