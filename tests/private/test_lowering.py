"""The interfaces behind `private/lowering.py`."""

import importlib

import pytest
import torch

from .helpers import covers, functionalized

aten = torch.ops.aten


@pytest.fixture
def lowering():
    return importlib.import_module("torch_attn_ops.private.lowering")


@covers("lowering.DispatchMode", on="torch.utils._python_dispatch.TorchDispatchMode, supports_higher_order_operators")
def test_a_dispatch_mode_sees_ops_and_higher_order_ops(lowering):
    seen = []

    class Watch(lowering.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x, choice = torch.zeros(2), torch.tensor(True)
    with Watch():
        x.exp()
        torch.ops.higher_order.cond(choice, torch.sin, torch.cos, (x,))
    assert seen == [aten.exp.default, torch.ops.higher_order.cond]


@covers("lowering.is_composite", "lowering.run_composite", on="OpOverload's has_kernel_for_dispatch_key and _op_dk")
def test_a_composite_runs_though_python_has_a_stand_in_for_it(lowering, define):
    op = define(CompositeImplicitAutograd=lambda x: x + 1)
    assert lowering.is_composite(op)
    assert not lowering.is_composite(torch.ops.attn._forward.default)
    op.py_impl(torch.DispatchKey.CompositeImplicitAutograd)(lambda x: NotImplemented)
    assert lowering.run_composite(op, torch.zeros(())) == 1


@covers(
    "lowering.traced_tensors",
    "lowering.present_value",
    "lowering.overwrite",
    on="FunctionalTensor's from_functional, replace_, commit_update and sync",
)
def test_overwriting_a_view_gives_its_buffer_a_new_value(lowering):
    def write(x):
        buffer = x + 1
        view, before = buffer[1], lowering.present_value(buffer)
        assert list(map(id, lowering.traced_tensors(([x, 3], {"view": view}, None, before)))) == [id(x), id(view)]
        assert lowering.present_value(buffer) is before
        lowering.overwrite(view, x[0] + 5)
        assert lowering.present_value(buffer) is not before
        return buffer

    assert functionalized(write, torch.zeros(2, 3)).tolist() == [[1] * 3, [5] * 3]


@covers("lowering.guards_on", "lowering.without_guards", on="FakeTensor.fake_mode.shape_env's guards, suppress_guards")
def test_a_branch_adds_a_guard_unless_they_are_suppressed(lowering):
    added = []

    def branch(x):
        before = len(lowering.guards_on(x))
        with lowering.without_guards(x):
            assert x.shape[0] < 70
        assert x.shape[0] < 90
        added.extend(lowering.guards_on(x)[before:])
        return x + 1

    functionalized(branch, torch.zeros(5))
    assert [str(guard).partition(" ")[2] for guard in added] == ["< 90"]


@covers("lowering.launch_on_copies", on="triton_kernel_wrap's triton_kernel_wrapper_functional and kernel_side_table")
def test_a_launch_returns_what_it_writes_and_leaves_the_arguments(lowering, device):
    kernels = pytest.importorskip("tests.private.kernel")
    source, target = torch.arange(4.0, device=device), torch.full((4,), 9.0, device=device)
    results = lowering.launch_on_copies(kernels.copy, 3, {"source": source, "target": target}, ["target"])
    assert {name: x.tolist() for name, x in results.items()} == {"target": [0, 1, 2, 9]}
    assert target.tolist() == [9] * 4
