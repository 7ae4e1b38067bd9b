"""CUDA graphs, the probe's experiments, and what a process does first."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from torch_attn_ops import probe
from torch_attn_ops.backends.cuda import arguments, experiments

from .cases import (
    DIM,
    assert_right,
    assert_same_bits,
    attend_with_lse,
    every_precision,
    random_packed,
    random_qkv,
    uniform,
)
from .conftest import HAS_CUDA, HAS_FP8
from .gradient_cases import assert_right_gradients, pose
from .gradient_oracle import differentiate
from .ops_helpers import bounds

pytestmark = [pytest.mark.gpu, every_precision]
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs the cuda back end")


def captured(inputs, **options):
    """(graph, (out, lse)), after one eager call."""
    attend_with_lse(*inputs, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, attend_with_lse(*inputs, **options)


@pytest.mark.parametrize("heads", [2, 48], ids=["one wave", "several"])
def test_a_captured_call_replays_on_new_inputs(backend, precision, device, heads):
    options = {"is_causal": True, "backend": backend, "precision": precision}
    inputs = random_qkv(device, 700, 900, DIM, heads=heads)
    graph, results = captured(inputs, **options)
    for seed in (1, 2):
        for old, values in zip(inputs, random_qkv(device, 700, 900, DIM, heads=heads, seed=seed), strict=True):
            old.copy_(values * seed + seed)
        graph.replay()
        assert_same_bits(results, attend_with_lse(*inputs, **options))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_a_captured_packed_call_follows_new_inputs_and_lengths(backend, precision, device, dtype):
    inputs, lengths = random_packed(device, [400] * 5, [400] * 5, heads=16, kv_heads=4)
    lengths = {name: x.to(dtype) for name, x in lengths.items()}
    options = lengths | {"is_causal": True, "backend": backend, "precision": precision}
    graph, results = captured(inputs, **options)
    batches = [
        ([0, 0, 2000, 0, 0], [0, 0, 2000, 0, 0]),
        ([1, 193, 0, 385, 1153], [700, 129, 5, 0, 1025]),
        ([3, 1, 1, 0, 2], [1, 1900, 7, 3, 0]),
    ]
    for seed, batch in enumerate(batches, 1):
        new = random_packed(device, [2000], [2000], heads=16, kv_heads=4, seed=seed)[0]
        for old, values in zip([*inputs, *lengths.values()], new + [bounds(x, device) for x in batch], strict=True):
            old.copy_(values)
        graph.replay()
        assert_right(*results, *inputs, precision, is_causal=True, **lengths)
        if backend != "torch":  # in a capture that one pads the sequences otherwise, which changes the order of sums
            assert_same_bits(results, attend_with_lse(*inputs, **options))


@pytest.mark.parametrize("option", ["seqused_k", "key_mask", "dense_mask"])
def test_a_captured_call_follows_a_new_mask_or_length(backend, precision, device, option):
    inputs = random_qkv(device, 700, 900, DIM, batch=2, heads=24, kv_heads=6)
    if option == "seqused_k":
        name, old, new = option, torch.tensor([5, 900], device=device), torch.tensor([899, 130], device=device)
    else:
        name, old = "attn_mask", uniform(device, 1 if option == "key_mask" else 700, 900) > 0.2
        old[:, :500] = False
        new = old.flip(1)
    graph, results = captured(inputs, backend=backend, precision=precision, **{name: old})
    old.copy_(new)
    graph.replay()
    assert_right(*results, *inputs, precision, **{name: new})


def test_each_replay_of_dropout_draws_a_new_mask(backend, precision, device):
    q, k, v = random_qkv(device, 300, DIM, DIM, heads=2)
    v.copy_(torch.eye(DIM))  # each output is then one weight
    graph, (out, lse) = captured([q.zero_(), k, v], dropout_p=0.5, backend=backend, precision=precision)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(out != 0)
        assert_right(out, lse, q, k, v, precision, dropout_p=0.5, kept=masks[-1])
    for share in *masks, masks[0] == masks[1]:
        assert share.float().mean().item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.backward
@pytest.mark.precisions("exact", "int8", "fp8")
def test_a_captured_step_that_sums_in_any_order_follows_new_inputs_and_lengths(backend, precision, device):
    """Such a backward adds into memory that every replay must clear."""

    def draw(seed, q_lens, k_lens):
        trailing = 600 - sum(q_lens)
        inputs, lengths = random_packed(device, q_lens, k_lens, trailing=trailing, heads=8, kv_heads=2, seed=seed)
        return pose(inputs, is_causal=True, seed=seed, **lengths)

    def tensors(problem):
        lengths = (problem.options[f"cu_seqlens_{side}"] for side in "qk")
        return *problem.inputs, problem.grad_out, problem.grad_lse, *lengths

    problem, how = draw(0, [200] * 3, [200] * 3), {"backend": backend, "precision": precision}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        differentiate(attend_with_lse, problem, **how)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = differentiate(attend_with_lse, problem, **how)
    for new in draw(1, [1, 385, 193], [300, 129, 150]), draw(2, [203, 0, 70], [0, 9, 264]):
        for old, values in zip(tensors(problem), tensors(new), strict=True):
            old.copy_(values)
        graph.replay()
        assert_right_gradients(got, new, precision)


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

QUANTIZED = {quantized!r}
q, k, v = random_qkv("cuda", 300, 500, 128, heads=2)

def capture():
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(record=True) as caught, torch.cuda.graph(graph):
        warnings.simplefilter("always")
        outs = dict((p, sage(q, k, v, precision=p)) for p in ("exact", QUANTIZED))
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
    prelude = PRELUDE.format(sabotage=sabotage, quantized="int8_fp8" if HAS_FP8 else "int8")
    command = [sys.executable, "-c", prelude + program]
    return subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1], text=True).splitlines()


@needs_cuda
def test_a_capture_as_the_first_call_runs_triton_and_warns_once(tmp_path):
    first, warning, after_probe = in_new_process("capture(); torch_attn_ops.probe(); capture()", tmp_path)
    assert (first, after_probe) == ("triton", "cuda")  # the CUDA kernels were compiled inside the second capture
    assert "Call torch_attn_ops.probe(device)" in warning


@needs_cuda
def test_reduce_overhead_as_the_first_call(tmp_path):
    program = """
compiled = torch.compile(lambda *x: sage(*x, precision="int8", backend="cuda"), mode="reduce-overhead", fullgraph=True)
for seed in range(4):
    inputs = random_qkv("cuda", 300, 500, 128, heads=2, seed=seed)
    assert_right(compiled(*inputs), None, *inputs, "int8")
print(torch._dynamo.utils.counters["inductor"]["cudagraph_skips"])
"""
    assert in_new_process(program, tmp_path) == ["0"]


@needs_cuda
@pytest.mark.parametrize(
    ("missing", "wanted"),
    [("cuda.bindings.nvrtc", "triton back end"), ("triton", "cuda back end")],
    ids=["no NVRTC", "no Triton"],
)
def test_either_compiler_is_enough(tmp_path, missing, wanted):
    program = 'assert_right(sage(q, k, v, precision="int8"), None, q, k, v, "int8"); print(explain(sage, q, k, v))'
    assert in_new_process(program, tmp_path, f"sys.modules[{missing!r}] = None")[0].startswith(wanted)
