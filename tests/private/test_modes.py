"""The interfaces behind `private/modes.py`."""

# ruff: noqa: PLW0108  (a lambda gives Dynamo a Python frame to trace)

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from torch_attn_ops.private import modes

from .helpers import compiled, covers, in_a_thread


class Swap(TorchFunctionMode):
    """Makes every sin a cos."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if torch.compiler.is_dynamo_compiling():
            func, args = modes.traceable_under(self, func, args)
        return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))


@covers("modes.function_modes", on="torch._C._len_torch_function_stack and _get_function_stack_at")
def test_a_threads_modes_are_listed_outermost_first():
    with Swap() as outer, Swap() as inner:
        assert modes.function_modes() == [outer, inner]
        assert in_a_thread(modes.function_modes) == []
    assert modes.function_modes() == []


@covers("modes.without_torch_function_check", on="multi_head_attention_forward's use of the global has_torch_function")
def test_a_mode_sees_inside_the_twin_of_a_function():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    twin = modes.without_torch_function_check(functional.multi_head_attention_forward)
    x, inward, outward = torch.ones(3, 1, 4), torch.ones(12, 4), torch.ones(4, 4)
    with Watch():
        twin(x, x, x, 4, 2, inward, None, None, None, False, 0.0, outward, None, need_weights=False)
    assert functional.scaled_dot_product_attention in seen


@pytest.mark.parametrize("reentrant", [False, True])
@covers("modes.wrap_recomputation", on="torch.utils.checkpoint._CheckpointFrame, CheckpointFunction's ctx.run_function")
def test_only_a_checkpoints_second_run_is_wrapped(monkeypatch, reentrant):
    frame, events = torch.utils.checkpoint._CheckpointFrame, []
    monkeypatch.setattr(frame, "__init__", frame.__init__)
    monkeypatch.setattr(CheckpointFunction, "forward", vars(CheckpointFunction)["forward"])

    def wrap(function):
        events.append("wrap")
        return lambda *args: events.append("wrapper") or function(*args)

    modes.wrap_recomputation(wrap)
    x = torch.ones((), requires_grad=True)
    out = checkpoint(lambda x: events.append("run") or x.sin(), x, use_reentrant=reentrant)
    assert sorted(events) == ["run", "wrap"]
    out.backward()
    assert events[2:] == ["wrapper", "run"]


@covers(
    "modes.run_under",
    on="torch._C._push_on_torch_function_stack and _pop_torch_function_stack, "
    "torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer",
)
def test_a_mode_is_entered_and_left_inside_a_compiled_checkpoint():
    mode, x = Swap(), torch.zeros((), requires_grad=True)

    def both(x):
        return modes.run_under(mode, lambda x: torch.sin(x), x), torch.sin(x)

    assert both(x) == compiled(lambda x: checkpoint(both, x, use_reentrant=False))(x) == (1, 0)


@covers("modes.traceable_under", on="torch._ops.HigherOrderOperator, its subclasses' names and their arguments' order")
def test_a_traced_mode_reaches_the_bodies_of_higher_order_ops():
    mode, region = Swap(), torch.compiler.nested_compile_region(lambda x: torch.sin(x))

    def bodies(x):
        return (
            checkpoint(lambda x: torch.sin(x), x, use_reentrant=False),
            torch.cond(x.sum() < 1, lambda x: torch.sin(x), lambda x: x + 5, (x,)),
            torch.cond(x.sum() > 1, lambda x: x + 5, lambda x: torch.sin(x), (x,)),
            torch.while_loop(lambda x: x.sum() < 0.25, lambda x: (x + torch.sin(x) / 2 + 0.5,), (x,))[0],
            region(x),
            torch.sin(x.unflatten(0, (1, 1))),
        )

    found = compiled(lambda x: modes.run_under(mode, bodies, x))(torch.zeros(1))
    assert [x.item() for x in found] == [1] * 6
