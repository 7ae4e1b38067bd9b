"""The drop-in function against PyTorch's own. Shapes are compared in float64, where any difference shows."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torch_attn_ops
from torch_attn_ops.integrations.sdpa import override, scaled_dot_product_attention

from .cases import L1_LIMITS, every_precision
from .ops_helpers import qkv, randn, relative_error
from .sdpa_models import compiled

CPU = torch.device("cpu")
Q, K = (2, 4, 3, 8), (2, 4, 5, 8)
GQA = {"enable_gqa": True}


def pytorch(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*args, **options)


def doubles(*shapes, grad=False):
    return randn(*shapes, device=CPU, dtype=torch.float64, grad=grad)


def assert_as_pytorch(*inputs, attention=scaled_dot_product_attention, **options):
    leaves = [x for x in inputs if x.requires_grad]
    results = []
    for function in attention, pytorch:
        out = function(*inputs, **options)
        grads = torch.autograd.grad(out, leaves, doubles(out.shape), materialize_grads=True) if leaves else ()
        results.append((out, *grads))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)


SHAPES = {
    "2-D": ([(3, 8), (5, 8), (5, 6), (3, 5)], {}),
    "3-D": ([(4, 3, 8), (4, 5, 8), (4, 5, 8), (4, 1, 5)], {}),
    "5-D": ([(3, *Q), (3, *K), (3, *K), (3, 1, 1, 3, 5)], {}),
    "6-D": ([(2, 1, *Q), (1, 3, *K), K, (1, 1, 1, 1, 1, 5)], {}),
    "5-D with a 4-D mask": ([(3, *Q), (3, *K), (3, *K), (2, 1, 3, 5)], {}),
    "5-D grouped": ([(3, *Q), (3, 2, 2, 5, 8), (3, 2, 2, 5, 8)], GQA),
    "mixed ranks": ([(3, 8), (4, 5, 8), K, (5,)], {}),
    "shared keys": ([Q, (1, 1, 5, 8), (1, 1, 5, 8), (3, 1)], {}),
    "shared queries": ([(1, 1, 3, 8), K, K, (2, 4, 3, 5)], {}),
    "only v has a batch": ([(1, 1, 3, 8), (1, 1, 5, 8), K, ()], {}),
    "one key head": ([Q, (2, 1, 5, 8), K], {}),
    "grouped": ([Q, (2, 2, 5, 8), (2, 2, 5, 6), (4, 3, 5)], GQA),
    "k and v grouped differently": ([(1, 12, 3, 8), (1, 2, 5, 8), (1, 3, 5, 8)], GQA),
    "causal, more keys": ([Q, K, K], {"is_causal": True}),
    "causal, more queries": ([K, Q, Q], {"is_causal": True, "scale": 0.7}),
    "all dropped": ([Q, K, K, (3, 5)], {"dropout_p": 1.0}),
    "no batch": ([(0, 4, 3, 8), (1, 4, 5, 8), (1, 4, 5, 8)], {}),
    "no heads": ([(2, 0, 3, 8), (2, 0, 5, 8), (2, 0, 5, 8)], {}),
    "no queries": ([(2, 4, 0, 8), K, K], {}),
    "no keys": ([Q, (2, 4, 0, 8), (2, 4, 0, 8)], {}),
    "no channels": ([(2, 4, 3, 0), (2, 4, 5, 0), K], {"scale": 1.0}),
    "no value channels": ([(4, 3, 8), (4, 5, 8), (4, 5, 0)], {}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_results_and_gradients_are_pytorchs(name):
    shapes, options = SHAPES[name]
    assert_as_pytorch(*doubles(*shapes, grad=True), **options)


@pytest.mark.parametrize("name", ["2-D", "6-D", "k and v grouped differently"])
def test_it_compiles_whole(name):
    shapes, options = SHAPES[name]
    assert_as_pytorch(*doubles(*shapes), attention=compiled(scaled_dot_product_attention, "eager"), **options)


def test_one_dynamic_graph_serves_every_length():
    graphs = []

    def attention(q, k, v):
        return scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=True, **GQA, precision="exact")

    function = compiled(attention, lambda graph, inputs: graphs.append(graph) or graph, dynamic=True)
    for length in 5, 7, 11:
        inputs = doubles((3, length, 4, 8), (3, 2, length + 1, 8), (3, 2, length + 1, 8))
        torch.testing.assert_close(function(*inputs), attention(*inputs), rtol=0, atol=0)
    assert len(graphs) == 1


def test_arguments_go_by_position_or_by_name():
    q, k, v, mask = doubles(Q, K, K, (3, 5))
    named = {"query": q, "key": k, "value": v, "attn_mask": mask, "dropout_p": 0, "is_causal": False, "scale": 0.3}
    expected = pytorch(**named)
    torch.testing.assert_close(scaled_dot_product_attention(**named), expected)
    torch.testing.assert_close(scaled_dot_product_attention(*named.values(), False), expected)


def test_a_row_that_sees_nothing_is_zero():
    mask = torch.arange(15).view(3, 5) > 6
    inputs = doubles(Q, K, K, grad=True)
    assert_as_pytorch(*inputs, mask)
    assert not scaled_dot_product_attention(*inputs, mask)[:, :, 0].any()


def test_a_mask_and_is_causal_both_apply():
    q, k, v, bias = doubles(Q, K, K, (3, 5))
    both = bias.masked_fill(torch.ones(3, 5).tril() == 0, -torch.inf)
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, bias, is_causal=True), pytorch(q, k, v, both))


def test_an_expanded_key_mask_stays_compact_when_batches_are_joined(monkeypatch):
    shapes, sage = [], torch_attn_ops.sage
    monkeypatch.setattr("torch_attn_ops.ops.sage", lambda *a, **o: shapes.append(o["attn_mask"].shape) or sage(*a, **o))
    *inputs, mask = doubles((3, *Q), (3, *K), (3, *K), (3, 1, 1, 1, 5))
    assert_as_pytorch(*inputs, mask.expand(3, 2, 4, 3, 5))
    assert shapes == [(6, 1, 1, 5)]


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_biases(bias, diagonal):
    q, k, v = doubles(Q, K, K)
    expected = pytorch(q, k, v, torch.ones(3, 5, dtype=torch.bool).tril(diagonal))
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, bias(3, 5)), expected)
    with override():
        torch.testing.assert_close(functional.scaled_dot_product_attention(q, k, v, bias(3, 5)), expected)


@pytest.mark.parametrize("has_holes", [False, True])
def test_jagged_tensors_are_packed_sequences(has_holes):
    offsets = torch.tensor([0, 3, 8, 10])
    lengths = offsets.diff() - int(has_holes)
    leaves = doubles((10, 4, 8), (10, 2, 8), (10, 2, 6), grad=True)
    how = {"lengths": lengths if has_holes else None, "max_seqlen": 5}
    q, k, v = (torch.nested.nested_tensor_from_jagged(x, offsets, **how).transpose(1, 2) for x in leaves)
    out = scaled_dot_product_attention(q, k, v, is_causal=True, **GQA)
    assert out.shape == (*q.shape[:3], 6)
    rows = [slice(start, start + length) for start, length in zip(offsets.tolist(), lengths.tolist(), strict=False)]
    ours = torch.cat([out.transpose(1, 2).values()[at] for at in rows])
    each = [pytorch(*(x[at].transpose(0, 1) for x in leaves), is_causal=True, **GQA) for at in rows]
    theirs = torch.cat(each, 1).transpose(0, 1)
    torch.testing.assert_close(*[(x, *torch.autograd.grad(x.square().sum(), leaves)) for x in (ours, theirs)])
    assert has_holes or out.transpose(1, 2).to_padded_tensor(0.0).shape == (3, 5, 4, 6)


@every_precision
def test_each_precision_is_the_ops_own_and_close_to_pytorch(device, precision):
    q, k, v = qkv(device, 70, 90)
    route = {"op": "fp8"} if precision == "fp8" else {"precision": precision}
    out = scaled_dot_product_attention(q, k, v, is_causal=True, **GQA, **route)
    op = getattr(torch_attn_ops, route.pop("op", "sage"))
    assert torch.equal(out, op(q, k, v, is_causal=True, align="top_left", **route))
    expected = pytorch(q.double(), k.double(), v.double(), is_causal=True, **GQA)
    assert relative_error(out, expected) < L1_LIMITS[precision][0]


def test_the_result_lies_in_memory_as_q_does(device):
    q, k, v = qkv(device)
    out = scaled_dot_product_attention(q, k, v, **GQA)
    turned = scaled_dot_product_attention(q.transpose(1, 2).contiguous().transpose(1, 2), k, v, **GQA)
    assert out.is_contiguous()
    assert turned.transpose(1, 2).is_contiguous()
    assert torch.equal(out, turned)


def test_dropout_is_the_ops(device):
    q, k, v = qkv(device)
    torch.manual_seed(1)
    out = scaled_dot_product_attention(q, k, v, dropout_p=0.3, **GQA)
    torch.manual_seed(1)
    assert torch.equal(out, torch_attn_ops.flash(q, k, v, dropout_p=0.3))


def test_fp32_masks_go_with_16_bit_inputs_and_autocast_takes_mixed_ones(device):
    q, k, v = qkv(device)
    (mask,) = randn((9, 13), device=device)
    out = scaled_dot_product_attention(q, k, v, mask, **GQA)
    assert relative_error(out, pytorch(*(x.double() for x in (q, k, v, mask)), **GQA)) < L1_LIMITS["exact"][0]
    with torch.autocast(device.type, torch.bfloat16):
        mixed = scaled_dot_product_attention(q.float(), k.float(), v, mask.bfloat16(), **GQA)
    assert torch.equal(mixed, scaled_dot_product_attention(q, k, v, mask.bfloat16(), **GQA))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(8,), (8,), (8,)], {}, "query is 1-D"),
        ([(3, 8), (5, 8), (5, 8)], GQA, "at least 3-D"),
        ([Q, (2, 2, 5, 8), (2, 2, 5, 8)], {}, "enable_gqa"),
        ([Q, (2, 3, 5, 8), K], GQA, "must divide"),
        ([Q, (3, 4, 5, 8), (3, 4, 5, 8)], {}, "key has batch sizes"),
        ([Q, (2, 4, 5, 7), K], {}, "its dim must be 8"),
        ([Q, K, (2, 4, 6, 8)], {}, "its tokens must be 5"),
        ([Q, K, K, (3, 6)], {}, "must broadcast"),
        ([Q, K, K, (1, 1, 1, 3, 5)], {}, "must broadcast"),
        ([Q[1:], K[1:], K[1:], (1, 1, 4, 3, 5)], {}, "more dimensions"),
        ([(1, *Q), (1, *K), (3, *K), (3, 1, 1, 3, 5)], {}, "attn_mask has batch sizes"),
        ([Q, K, K], {"attn_mask": torch.zeros(3, 5, dtype=torch.half)}, "attn_mask has dtype torch.float16"),
        ([Q, K, K], {"attn_mask": [True]}, "attn_mask is a list"),
        ([Q, K, K], {"attn_mask": causal_lower_right(2, 5)}, r"CausalBias for \(2, 5\)"),
        ([Q, K, K], {"attn_mask": causal_upper_left(3, 5), "is_causal": True}, "must then be False"),
        ([Q, K, K], {"dropout_p": 1.5}, "dropout_p is 1.5"),
        ([Q, K, K], {"is_causal": None}, "is_causal is a NoneType"),
        ([Q, K, K], {"causal": True}, "no option 'causal'"),
    ],
)
def test_what_pytorch_rejects_is_rejected(shapes, options, message):
    inputs = doubles(*shapes)
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)):
        pytorch(*inputs, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_dot_product_attention(*inputs, **options)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_what_cannot_be_served_raises():
    with pytest.raises(ValueError, match="from 1 to 576"):
        scaled_dot_product_attention(*doubles(*[(3, 577)] * 3))
    strided = torch.nested.nested_tensor(doubles((4, 3, 8), (4, 5, 8)))
    jagged = torch.nested.nested_tensor(doubles((3, 4, 8), (5, 4, 8)), layout=torch.jagged)
    for inputs in [strided] * 3, [jagged] * 3, [jagged.transpose(1, 2), *doubles(K, K)]:
        with pytest.raises(ValueError, match="ragged tokens"):
            scaled_dot_product_attention(*inputs)


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ({"op": "fast"}, "op is 'fast'"),
        ({"precision": "int4"}, "precision is 'int4'"),
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"op": "flash", "precision": "int8"}, "flash has no option 'precision'"),
        ({"backend": "cudnn"}, "backend is 'cudnn'"),
        ({"softcap": -1.0}, "softcap is -1.0"),
        ({"window_size": (1, 2, 3)}, "window_size is"),
        ({"align": "bottom_right"}, "the model's own call decides it"),
    ],
)
def test_a_bad_route_raises_at_once(route, message):
    with pytest.raises((TypeError, ValueError), match=message):
        override(**route)
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_dot_product_attention(*doubles(Q, K, K), **route)
