"""`lower_to_triton`: a lowered program computes what the Triton back end does, and its package needs only torch."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.export.passes import move_to_device_pass

import torch_attn_ops
import torch_attn_ops.integrations  # registers its ops
from torch_attn_ops import lower_to_triton
from torch_attn_ops.lowering import calls

from .cases import assert_same_bits
from .conftest import skip_without_fp8
from .lowering_cases import CASES, EXAMPLE, IN_FP8, Program, Sizes, expected, exported, outcome
from .ops_helpers import qkv, randn, relative_error, run_python

pytestmark = [pytest.mark.parametrize("backend", ["triton"], indirect=True), pytest.mark.usefixtures("backend")]


def export(function, *inputs, **how):
    return torch.export.export(Program(lambda *args: function(*args[:-1])), inputs, **how)


def skip_unless_runnable(case):
    if case in IN_FP8:
        skip_without_fp8("fp8")


def ops_in(program):
    return {str(node.target) for node in program.graph.nodes if str(node.target).startswith("attn.")}


def launches_in(program):
    return [node for node in program.graph.nodes if "kernel_idx" in node.kwargs]


def bits(tensor):
    return tensor.flatten().contiguous().view(torch.uint8)


class Strict(torch.fx.Interpreter):
    """Fails a launch that changes an argument which it did not declare: Inductor would lose that write."""

    def call_function(self, target, args, kwargs):
        given = [x for x in kwargs.get("kwargs", {}).values() if isinstance(x, torch.Tensor)]
        before = [bits(x).clone() for x in given]
        results = super().call_function(target, args, kwargs)
        assert all(map(torch.equal, map(bits, given), before))
        return results


@pytest.mark.parametrize("case", CASES)
def test_a_lowered_program_gives_the_back_ends_bits_at_other_sizes(case, device):
    skip_unless_runnable(case)
    program = exported(case, device)
    before = str(program.graph)
    lowered = lower_to_triton(program)
    assert launches_in(lowered)
    assert not ops_in(lowered)
    assert str(program.graph) == before
    for sizes in [Sizes(2, 5, 140), *[Sizes(1, 1, 1)] * (device.type == "cuda" or case == "flat")]:
        got, want = outcome(Strict(lowered.module()).run, case, sizes, device), expected(case, sizes, device)
        for ours, theirs in zip(got, want, strict=True):
            assert torch.equal(bits(ours), bits(theirs))


def test_every_inner_op_is_lowered_but_for_gradients_debugging_and_transfers():
    inner = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("attn::_")}
    left_out = {"_backward", "_backward_with_remainder", "_no_backward", "_probabilities"}
    left_out |= {"_survey_runs", "_check_runs", "_ring_forward", "_ring_backward", "_trade_heads"}
    assert inner - {op.name() for op in calls.LOWERED} == {f"attn::{name}" for name in left_out}


def test_a_stored_and_decomposed_program_with_weights_and_dropout_is_lowered(device, tmp_path):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return torch_attn_ops.flash(super().forward(x), x, x, dropout_p=0.5, backend="triton")

    layer, (x,) = Layer(64, 64).to(device, torch.bfloat16), randn((1, 2, 9, 64), device=device, dtype=torch.bfloat16)
    torch.export.save(torch.export.export(layer, (x,)).run_decompositions(), tmp_path / "layer.pt2")
    lowered = lower_to_triton(torch.export.load(tmp_path / "layer.pt2"))
    assert not ops_in(lowered)
    results = []
    for run in layer, lowered.module():
        torch.manual_seed(0)
        with torch.no_grad():
            results.append(run(x))
    torch.testing.assert_close(*results, rtol=0, atol=0.05)


def test_equal_layers_share_one_kernel(device):
    lowered = lower_to_triton(
        export(lambda q, k, v: torch_attn_ops.flash(torch_attn_ops.flash(q, k, v), k, v), *qkv(device))
    )
    first, second = launches_in(lowered)
    assert first.kwargs["kernel_idx"] == second.kwargs["kernel_idx"]


def test_sizes_that_export_left_unrelated_are_checked_when_the_program_runs(device):
    q, k, v = qkv(device, dtype=torch.float16)
    shapes = (({}, {2: Dim("keys")}, {2: Dim("values")}),)
    run = lower_to_triton(export(torch_attn_ops.flash, q, k, v, dynamic_shapes=shapes)).module()
    assert_same_bits(run(q, k, v), torch_attn_ops.flash(q, k, v, backend="triton"))
    with pytest.raises(RuntimeError, match="sizes of an attention call's arguments do not fit"):
        run(q, k, v[:, :, :5].contiguous())


def test_staged_inputs_whose_batches_export_left_unrelated(device):
    def attend(q, k, v):
        return torch_attn_ops.sage_staged(q, torch_attn_ops.quantize_k(k, backend="triton"), v, backend="triton")[0]

    inputs = qkv(device, dtype=torch.float16)
    lowered = lower_to_triton(export(attend, *inputs, dynamic_shapes=(({0: Dim.AUTO},) * 3,)))
    assert_same_bits(lowered.module()(*inputs), attend(*inputs))


def test_a_length_that_depends_on_data(device):
    def attend(q, k, v, kept):
        at = kept.nonzero()[:, 0]
        return torch_attn_ops.flash(q, k[:, :, at], v[:, :, at], backend="triton")

    inputs, keys = qkv(device, dtype=torch.float16), torch.arange(13, device=device)
    run = lower_to_triton(export(attend, *inputs, keys < 4)).module()
    assert_same_bits(run(*inputs, keys > 2), attend(*inputs, keys > 2))
    with pytest.raises(RuntimeError, match=r"u\d+ >= 1|0 < u\d|u\d+ > 0"):
        run(*inputs, keys < 0)


def test_what_cannot_be_lowered_is_refused(device):
    q, k, v = qkv(device)
    with pytest.raises(TypeError, match=r"program is a Program; it must be what torch\.export\.export returns"):
        lower_to_triton(Program(torch_attn_ops.flash))
    with pytest.raises(ValueError, match="backend='torch'; to be lowered it must allow 'triton'"):
        lower_to_triton(export(lambda *x: torch_attn_ops.flash(*x, backend="torch"), q, k, v))
    with pytest.raises(ValueError, match="value_dim is dynamic"):
        lower_to_triton(export(torch_attn_ops.flash, q, k, v, dynamic_shapes=(({}, {}, {3: Dim("dim", max=128)}),)))
    with pytest.raises(ValueError, match="float64 is not supported"):
        lower_to_triton(export(torch_attn_ops.flash, q.double(), k.double(), v.double()))
    with pytest.raises(ValueError, match=r"_cache_append.* cannot be lowered.* once run_decompositions"):
        lower_to_triton(exported("flat", device, dynamic=False).run_decompositions())


def test_a_branch_on_a_dynamic_size_is_refused(device, monkeypatch):
    monkeypatch.setattr("torch_attn_ops.backends.triton.bounds.most", max)
    with pytest.raises(ValueError, match="can be lowered only for sizes with"):
        lower_to_triton(exported("far", device))


def test_a_size_that_pytorch_makes_static_is_refused(device, monkeypatch):
    def decompose(program, table, whole=torch.export.ExportedProgram.run_decompositions):
        int(next(iter(program.graph.nodes)).meta["val"].shape[0])
        return whole(program, table)

    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", decompose)
    with pytest.raises(ValueError, match=r"PyTorch made inputs_0\.shape\[0\].* static"):
        lower_to_triton(exported("far", device))


def test_an_fp8_cache_is_refused_below_sm89(device, monkeypatch):
    program = exported("paged", device)
    ampere = dataclasses.replace(torch_attn_ops.probe(device), arch=80)
    monkeypatch.setattr("torch_attn_ops.dispatch.probe", lambda device: ampere)
    with pytest.raises(ValueError, match="an FP8 cache cannot be lowered for sm80"):
        lower_to_triton(program)


def test_a_program_on_the_cpu_is_told_to_move(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"attends on cpu.*move_to_device_pass"):
        lower_to_triton(export(torch_attn_ops.flash, *qkv("cpu")))


COMPILE_AS_INDUCTOR = """
import os; os.environ.pop("TRITON_INTERPRET", None)
import types, unittest.mock as mock, torch, torch_attn_ops, triton, triton.language as tl
from torch._higher_order_ops.triton_kernel_wrap import get_kernel
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code as text_of
from tests import lowering_cases as cases, triton_compiler
with triton_compiler.compiling_for(90) as kernels, mock.patch("torch_attn_ops.lowering.program.device_fault") as fault:
    fault.return_value = None
    lowered = torch_attn_ops.lower_to_triton(cases.exported("far", "cpu"))
    cases.outcome(lowered.module(), "far", cases.EXAMPLE, "cpu")
assert [kernel.metadata.enable_fp_fusion for kernel in kernels] == [False, False] and "wgmma" in kernels[1].asm["ptx"]
index = [node.kwargs["kernel_idx"] for node in lowered.graph.nodes if "kernel_idx" in node.kwargs][-1]
meta = {}
exec("@wrap\\n" + text_of(get_kernel(index).fn), {"wrap": lambda kernel: types.SimpleNamespace(triton_meta=meta)})
print(meta)
"""


def test_generated_kernels_compile_and_inductors_copy_of_one_turns_fusion_off():
    assert run_python(COMPILE_AS_INDUCTOR).strip() == "{'enable_fp_fusion': False}"


RUN_PACKAGE = """
import json, sys
sys.modules["torch_attn_ops"] = None
import torch, torch._inductor.codecache
package, outcomes, peaks = torch._inductor.aoti_load_package("package.pt2"), [], []
for inputs in torch.load("inputs.pt"):
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = package(*inputs)
    peaks.append(torch.cuda.max_memory_allocated() - held)
    outcomes.append([*(results if isinstance(results, (tuple, list)) else [results]), *inputs])
torch.save(outcomes, "outcomes.pt")
print(json.dumps(peaks))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dynamic"), [*((case, True) for case in CASES), ("masked", False)])
def test_the_package_runs_without_this_library(case, dynamic, device, tmp_path):
    skip_unless_runnable(case)
    program = (
        move_to_device_pass(exported(case, "cpu"), device) if case == "staged" else exported(case, device, dynamic)
    )
    torch._inductor.aoti_compile_and_package(lower_to_triton(program), package_path=str(tmp_path / "package.pt2"))
    sizes = [Sizes(1, 1, 1), Sizes(2, 5, 140), Sizes(5, 100, 4000)] if dynamic else [EXAMPLE]
    torch.save([CASES[case][1](each, device) for each in sizes], tmp_path / "inputs.pt")
    done = subprocess.run(
        [sys.executable, "-c", RUN_PACKAGE], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    for each, got in zip(sizes, torch.load(tmp_path / "outcomes.pt"), strict=True):
        for ours, theirs in zip(got, expected(case, each, device), strict=True):
            assert torch.equal(ours.double().isinf(), theirs.double().isinf())
            ours, theirs = (x.double().nan_to_num(torch.nan, neginf=0) for x in (ours, theirs))
            assert relative_error(ours, theirs) < 2e-3  # Inductor rounds what lies between the kernels in its own way
    if case == "flat":
        pool = got[-3]
        assert json.loads(done.stdout)[-1] < pool.nbytes / 4  # so no cache was copied


@pytest.mark.gpu
def test_the_example_times_a_package():
    example = Path(__file__).parents[1] / "docs" / "examples" / "lowered_package.py"
    report = run_python(example.read_text(), "--heads", 2, "--tokens", 300)
    assert [line.split()[0] for line in report.splitlines()[1:]] == ["sdpa", "package", "triton", "library"]
