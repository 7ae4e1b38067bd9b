"""The interfaces behind `private/tensors.py`."""

import contextlib

import torch

from torch_attn_ops.private import tensors

from .helpers import covers, functionalized, traced


@covers("tensors.storage_of", on="UntypedStorage._cdata")
def test_views_share_a_storage_in_a_trace_too():
    def compare(x, y):
        assert tensors.storage_of(x) == tensors.storage_of(x[1:].T) != tensors.storage_of(y)
        return x + y

    for run in (lambda function, *inputs: function(*inputs)), traced, functionalized:
        run(compare, torch.ones(3, 3), torch.ones(3, 3))


@covers("tensors.functional_base", on="FunctionalTensor's _base and _inference_mode_base")
def test_a_view_made_in_the_graph_has_a_base_under_inference_mode_too():
    def look(x):
        assert tensors.functional_base(x) is None
        assert tensors.functional_base(x[1:][:, 1]) is x
        return x + 1

    for context in contextlib.nullcontext(), torch.inference_mode():
        with context:
            functionalized(look, torch.ones(4, 3))
    assert tensors.functional_base(torch.ones(3)[1:]) is None


@covers(
    "tensors.hides_its_base",
    on="torch._C._functionalization.get_view_meta_sequence, the names of its steps' classes, FunctionalTensor.elem",
)
def test_only_a_new_dtype_or_a_detached_view_hides_its_base():
    def look(x):
        assert not any(map(tensors.hides_its_base, (x, x[1:], x.detach(), x.detach()[1:])))
        assert all(map(tensors.hides_its_base, (x.view(torch.int32), x.view(torch.int32)[1:], x[1:].detach())))
        return x + 1

    functionalized(look, torch.ones(4, 3))


@covers("tensors.jagged_like", on="NestedTensor's _maybe_min_seqlen and _maybe_max_seqlen")
def test_a_jagged_tensor_keeps_the_others_sequences_and_padding():
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    like = tensors.jagged_like(nested, torch.ones(5, 6))
    assert like.shape[1] == nested.shape[1]
    assert like.to_padded_tensor(0).shape == (2, 3, 6)
