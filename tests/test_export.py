"""Every op under torch.export and AOTInductor, with a dynamic batch and dynamic lengths."""

import pytest
import torch
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves, tree_map

from torch_attn_ops import flash

from .export_programs import INFERENCE, LARGER, PROGRAMS, Program, qkv, runnable
from .ops_helpers import run_python


@pytest.mark.parametrize("name", runnable(PROGRAMS))
def test_exported_on_a_cpu_whole_and_decomposed(device, name):
    """With no pass that moves it. Without a GPU, the meta device shows that a program is not tied to the CPU."""
    module = PROGRAMS[name]()
    whole = module.exported("cpu")
    for program in whole, whole.run_decompositions():
        module.assert_runs(run := program.module(), device)
        results = run(tree_map(lambda x: x.to("meta"), module.inputs("cpu", LARGER)))
        assert all(x.is_meta for x in tree_leaves(results))


@pytest.mark.parametrize("name", runnable([*INFERENCE, "dropout"]))
def test_strict(device, name):
    module = PROGRAMS[name]()
    module.assert_runs(module.exported(device, strict=True).module(), device)


class Twice(torch.nn.Module):
    def forward(self, q, k, v):
        return torch.stack([flash(q, k, v, dropout_p=0.5, backend="torch") for _ in range(2)])


def test_a_decomposed_program_trains_with_a_mask_for_each_call(device):
    inputs = qkv(device, LARGER)
    program = torch.export.export(Twice(), tuple(inputs)).run_decompositions()
    found = []
    for module in torch.compile(program.module(), backend="aot_eager"), Twice():
        torch.manual_seed(0)
        out = module(*[x.requires_grad_() for x in inputs])
        found.append((out, torch.autograd.grad(out.sum(), inputs)))
    assert not torch.equal(*found[0][0])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", runnable(["attention", "dropout", "cache"]))
def test_moved_to_a_gpu(device, name):
    module = PROGRAMS[name]()
    module.assert_runs(move_to_device_pass(module.exported("cpu").run_decompositions(), device).module(), device)


class Everything(Program):
    """Every op for inference. Inductor has its own seeds, so of dropout it is known only that masks differ."""

    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({name: module() for name, module in INFERENCE.items()})

    def inputs(self, device, sizes):
        return {name: part.inputs(device, sizes) for name, part in self.parts.items()} | {"dropped": qkv(device, sizes)}

    def forward(self, x):
        dropped = [flash(*x["dropped"], dropout_p=0.5, backend="torch") for _ in range(2)]
        return {name: part(x[name]) for name, part in self.parts.items()} | {"dropped": dropped}

    def check(self, results, x, before):
        for name, part in self.parts.items():
            part.check(results[name], x[name], before[name])
        assert x["dropped"][0].shape[2] == 1 or not torch.equal(*results["dropped"])


@pytest.mark.needs_fp8
def test_a_new_process_runs_a_saved_program_and_its_package(device, tmp_path):
    program = Everything().exported(device)
    torch.export.save(program, tmp_path / "program.pt2")
    package = str(tmp_path / "package.pt2")
    # For one small package, trying out vector instructions and precompiling a header cost more than they save.
    quickly = {"cpp.vec_isa_ok": False, "aot_inductor.precompile_headers": False}
    torch._inductor.aoti_compile_and_package(program, package_path=package, inductor_configs=quickly)
    loading = """
import pathlib, sys, torch, torch._inductor
from tests.test_export import Everything
folder, device = pathlib.Path(sys.argv[1]), torch.device(sys.argv[2])
Everything().assert_runs(torch._inductor.aoti_load_package(str(folder / "package.pt2")), device)
print("package")
Everything().assert_runs(torch.export.load(folder / "program.pt2").module(), device)
print("program")
"""
    assert run_python(loading, tmp_path, device).split() == ["package", "program"]
