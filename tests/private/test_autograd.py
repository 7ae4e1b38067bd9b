"""The interfaces behind `private/autograd.py`."""

import torch
from torch.autograd import forward_ad

from torch_attn_ops.private import autograd

from .helpers import covers


@covers("autograd.below_autograd", on="torch._C._AutoDispatchBelowAutograd")
def test_below_autograd_records_nothing_and_leaves_grad_mode_on():
    x = torch.ones(2, requires_grad=True)
    with autograd.below_autograd():
        assert torch.is_grad_enabled()
        assert not x.sin().requires_grad
    assert x.sin().requires_grad


@covers("autograd.any_requires_grad", on="torch._C._any_requires_grad")
def test_any_requires_grad_looks_into_lists_and_keywords():
    plain, needy = torch.ones(2), torch.ones(2, requires_grad=True)
    assert not autograd.any_requires_grad(plain, None, 1.5, "word", [plain], [1, 2], mask=plain)
    assert autograd.any_requires_grad(plain, None, needy)
    assert autograd.any_requires_grad([plain, needy])
    assert autograd.any_requires_grad(plain, mask=needy)


@covers("autograd.in_forward_ad", on="torch.autograd.forward_ad._current_level")
def test_forward_mode_is_noticed():
    seen = [autograd.in_forward_ad()]
    with forward_ad.dual_level():
        seen.append(autograd.in_forward_ad())
    torch.func.jvp(lambda x: seen.append(autograd.in_forward_ad()) or x, (torch.ones(1),), (torch.ones(1),))
    assert [*seen, autograd.in_forward_ad()] == [False, True, True, False]


@covers(
    "autograd.Formula",
    "autograd.recording",
    on="torch.autograd.function._SingleLevelFunction, Function._compiled_autograd_key, "
    "torch._C._are_functorch_transforms_active, enable_single_level_autograd_function, _set_fwd_grad_enabled",
)
def test_a_formula_serves_autograd_and_each_level_of_torch_func(define):
    class Exp(autograd.Formula):
        @staticmethod
        def forward(ctx, x):
            with autograd.recording():
                result = op(x)
            ctx.save_for_backward(result)
            return result

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]  # twice the true one, to tell it from torch's own

        @staticmethod
        def jvp(ctx, tangent):
            return 3 * tangent

    op = define(CPU=torch.exp, Autograd=Exp.apply)
    x = torch.zeros((), requires_grad=True)
    assert torch.autograd.grad(op(x), x)[0] == 2
    assert torch.func.grad(torch.func.grad(op))(x) == 4
    assert torch.func.jvp(torch.func.grad(op), (x,), (torch.ones(()),))[1] == 6
    result = op(x)
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        result.backward()
    assert x.grad == 2
