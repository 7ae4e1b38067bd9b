"""The interfaces behind `private/sizes.py`."""

import pytest
import torch

from torch_attn_ops.private import sizes

from .helpers import covers, traced


@covers("sizes.hint", on="SymInt.node.hint")
def test_a_hint_is_the_examples_value_and_adds_no_guard():
    def look(x):
        found = [sizes.hint(size) for size in (x.shape[0] * 2, x.shape[0] > 9, x.nonzero().shape[0])]
        assert found == [10, False, None]
        assert not x.shape[0].node.shape_env.guards
        return x

    traced(look, torch.ones(5))


@covers("sizes.assume", on="torch._check")
def test_an_assumption_settles_a_branch_and_is_checked_when_the_program_runs():
    class First(torch.nn.Module):
        def forward(self, x):
            found = x.nonzero()
            sizes.assume(found.shape[0] > 0, lambda: "none found")
            return found[0] if found.shape[0] > 0 else x

    run = torch.export.export(First(), (torch.ones(3),)).module()
    assert run(torch.tensor([0.0, 0, 1])) == 2
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        run(torch.zeros(3))


@covers("sizes.assert_when_run", on="aten._assert_scalar, SymBool.node.shape_env.suppress_guards")
def test_a_condition_becomes_an_assertion_and_not_a_guard():
    def check(x):
        sizes.assert_when_run(x.shape[0] < 9, "too long")
        assert not x.shape[0].node.shape_env.guards
        return x

    graph = traced(check, torch.ones(5))
    graph(torch.ones(8))
    with pytest.raises(RuntimeError, match="too long"):
        graph(torch.ones(9))


@covers("sizes.export_as_general", on="SymBool.node.shape_env's axioms and get_implications")
def test_export_takes_a_general_size_for_more_than_1_and_runs_it_at_1():
    class Tiles(torch.nn.Module):
        def forward(self, x):
            count = (x.shape[0] + 3) // 4
            sizes.export_as_general(count)
            return x.new_ones(2, count, 3).transpose(0, 1).contiguous()

    program = torch.export.export(Tiles(), (torch.ones(9),), dynamic_shapes=[{0: torch.export.Dim("n", max=64)}])
    assert program.module()(torch.ones(3)).shape == (1, 2, 3)


@covers(
    "sizes.trace_long_products",
    on="torch.fx.experimental.proxy_tensor._build_proxy_for_sym_expr, and its tracer's sympy_expr_tracker",
)
def test_the_tracer_rebuilds_a_product_of_three_sizes():
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    def volume(x):
        with disable_proxy_modes_tracing():
            count = x.shape[1] * x.shape[2] * x.shape[0] * 7
        return x.new_zeros(count)

    sizes.trace_long_products()
    assert traced(volume, torch.ones(2, 3, 4))(torch.ones(3, 4, 5)).shape == (420,)
