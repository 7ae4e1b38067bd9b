"""The interfaces behind `private/dispatcher.py`."""

import pytest
import torch

from torch_attn_ops.private import dispatcher

from .helpers import covers, functionalized, traced

aten = torch.ops.aten


@covers("dispatcher.is_plain", "dispatcher.is_at_autograd", on="the keys that a kernel gets, DispatchKeySet.raw_repr")
def test_keys_tell_a_plain_call_from_every_other(define, device):
    seen = []

    def kernel(keys, x):
        seen.append((dispatcher.is_plain(keys), dispatcher.is_at_autograd(keys)))
        return x.clone()

    op, x = define(CompositeImplicitAutograd=kernel, with_keyset=True), torch.ones(2, device=device)
    op(x)
    with torch.no_grad():
        op(x)
    with torch.inference_mode():
        op(x)
    assert seen == [(True, True), (True, True), (True, False)]
    seen.clear()
    traced(op, x)
    functionalized(op, x)
    torch.func.grad(lambda x: op(x).sum())(x)
    assert set(seen) == {(False, False)}


@covers("dispatcher.without_key", on="torch._C._ExcludeDispatchKeyGuard")
def test_a_key_is_skipped_only_inside_the_context():
    x, skipping = torch.ones(2, 2), dispatcher.without_key("AutocastCPU")
    with torch.autocast("cpu", torch.bfloat16):
        context = skipping()
        assert (x @ x).dtype == torch.bfloat16
        with context:
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


@covers("dispatcher.check_types", on="torch._C._check_schema_allow_fake_script_object")
def test_arguments_are_checked_against_a_schema():
    dispatcher.check_types(aten.add.Tensor, torch.ones(2), torch.ones(3), alpha=2)  # running this would raise
    with pytest.raises(RuntimeError, match="argument 'alpha' but instead found type 'str'"):
        dispatcher.check_types(aten.add.Tensor, torch.ones(2), torch.ones(2), alpha="two")


@covers("dispatcher.argument_names", "dispatcher.written_arguments", on="OpOverload._schema")
def test_a_schema_names_the_arguments_and_those_that_are_written():
    assert dispatcher.argument_names(aten.add_.Tensor) == ["self", "other", "alpha"]
    assert dispatcher.written_arguments(aten.add_.Tensor) == ["self"]
    assert dispatcher.written_arguments(aten.view.default) == []


@covers("dispatcher.OP_TYPES", on="torch._ops.OpOverload and OpOverloadPacket")
def test_ops_are_told_from_functions():
    found = [isinstance(x, dispatcher.OP_TYPES) for x in (torch.ops.attn.sage, torch.ops.attn.sage.default, torch.add)]
    assert found == [True, True, False]
