"""CUDA graphs, the probe's experiments, and what a process does first."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from torch_attn_ops import probe, sage_with_lse
from torch_attn_ops.backends.cuda import arguments, experiments

from .cases import assert_same_bits, random_qkv
from .conftest import HAS_HOPPER

pytestmark = pytest.mark.gpu
on_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs the cuda back end")


@pytest.mark.parametrize("heads", [2, 48], ids=["one wave", "several"])
def test_a_captured_call_replays_on_new_inputs(backend, precision, device, heads):
    def attend(inputs):
        return sage_with_lse(*inputs, is_causal=True, backend=backend, precision=precision)

    probe(device)
    inputs = random_qkv(device, 700, 900, 128, heads=heads)
    attend(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = attend(inputs)
    for seed in (1, 2):
        new = random_qkv(device, 700, 900, 128, heads=heads, seed=seed)
        for old, values in zip(inputs, new, strict=True):
            old.copy_(values * seed + seed)
        graph.replay()
        assert_same_bits(results, attend(inputs))


def test_the_experiments_pass_and_keep_no_memory(device):
    before = torch.cuda.memory_allocated()
    assert experiments.run(probe(device)) == (None, None)
    assert torch.cuda.memory_allocated() == before


def test_the_capture_experiment_catches_a_launch_that_escapes(device, monkeypatch):
    def launch_elsewhere(work, stream):
        with monkeypatch.context() as patch:
            patch.setattr(arguments, "current_stream", lambda device: elsewhere.cuda_stream)
            with recorded(work, stream) as replay:
                elsewhere.synchronize()
                yield replay

    capabilities, elsewhere, recorded = probe(device), torch.cuda.Stream(), experiments.driver.recorded
    monkeypatch.setattr(experiments.driver, "recorded", contextmanager(launch_elsewhere))
    assert experiments.run(capabilities) == (
        None,
        "the probe's capture experiment failed: the kernel ran while it was being captured",
    )


PRELUDE = """
import sys, warnings
{sabotage}
import torch, torch_attn_ops
from tests.cases import assert_right, random_qkv
from torch_attn_ops import explain, sage

q, k, v = random_qkv("cuda", 300, 500, 128, heads=2)

def capture():
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(record=True) as caught, torch.cuda.graph(graph):
        warnings.simplefilter("always")
        outs = dict((p, sage(q, k, v, precision=p)) for p in ("exact", "int8_fp8"))
        print(explain(sage, q, k, v).backend)
    for old, new in zip((q, k, v), random_qkv("cuda", 300, 500, 128, heads=2, seed=1)):
        old.copy_(new)
    graph.replay()
    for precision, out in outs.items():
        assert_right(out, None, q, k, v, precision)
    for warning in caught:
        if "torch_attn_ops" in str(warning.message):
            print(warning.message)
"""


def in_new_process(program, folder, sabotage=""):
    """The lines that the program prints, with empty kernel caches."""
    environment = os.environ | {
        "TORCH_ATTN_OPS_CACHE": str(folder / "ours"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    command = [sys.executable, "-c", PRELUDE.format(sabotage=sabotage) + program]
    return subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1], text=True).splitlines()


@on_hopper
def test_a_capture_as_the_first_call_runs_triton_and_warns_once(tmp_path):
    first, warning, after_probe = in_new_process("capture(); torch_attn_ops.probe(); capture()", tmp_path)
    assert (first, after_probe) == ("triton", "cuda")  # the CUDA kernels were compiled inside the second capture
    assert "Call torch_attn_ops.probe(device)" in warning


@on_hopper
def test_reduce_overhead_as_the_first_call(tmp_path):
    program = """
compiled = torch.compile(lambda *x: sage(*x, precision="int8", backend="cuda"), mode="reduce-overhead", fullgraph=True)
for seed in range(4):
    inputs = random_qkv("cuda", 300, 500, 128, heads=2, seed=seed)
    assert_right(compiled(*inputs), None, *inputs, "int8")
print(torch._dynamo.utils.counters["inductor"]["cudagraph_skips"])
"""
    assert in_new_process(program, tmp_path) == ["0"]


@on_hopper
@pytest.mark.parametrize(
    ("missing", "wanted"),
    [("cuda.bindings.nvrtc", "triton back end"), ("triton", "cuda back end")],
    ids=["no NVRTC", "no Triton"],
)
def test_either_compiler_is_enough(tmp_path, missing, wanted):
    program = 'assert_right(sage(q, k, v, precision="int8"), None, q, k, v, "int8"); print(explain(sage, q, k, v))'
    assert in_new_process(program, tmp_path, f"sys.modules[{missing!r}] = None")[0].startswith(wanted)
