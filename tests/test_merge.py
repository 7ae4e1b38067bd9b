"""`merge`: values, empty parts, gradients, errors, compilation and export."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch.export import Dim

from torch_attn_ops import flash_with_lse, merge

from . import oracle
from .cases import DIM, assert_right, assert_same_bits, attend_with_lse, every_precision, random_qkv
from .layouts import VIEWS
from .ops_helpers import bounds, qkv, randn, with_gradients


def merged(parts, **options):
    return merge(*zip(*parts, strict=True), **options)


def random_parts(device, count=3, tokens=5, dtype=torch.float64, grad=True):
    """Row 0 is empty in every part, and row 1 in the first."""
    outs = randn(*[(2, 3, tokens, 4)] * count, device=device, dtype=dtype)
    lses = randn(*[(2, 3, tokens)] * count, device=device, dtype=torch.promote_types(dtype, torch.float32))
    for at, lse in enumerate(lses):
        lse[..., : 1 if at else 2] = -torch.inf
    return [[x.requires_grad_(grad) for x in tensors] for tensors in (outs, lses)]


@every_precision
def test_halves_with_opposite_offsets(backend, precision, device):
    q, k, v = random_qkv(device, 40, 260, DIM, heads=4, kv_heads=2)
    k = torch.cat([k[:, :, :130] + 5, k[:, :, 130:] - 5], 2)
    halves = zip(k.split(130, 2), v.split(130, 2), strict=True)
    out, lse = merged(attend_with_lse(q, *half, precision=precision, backend=backend) for half in halves)
    assert_right(out, lse, q, k, v, precision)


@pytest.mark.parametrize("layout", ["HND", "NHD", "packed"])
def test_results_and_gradients_are_those_of_attention_over_all_keys(device, layout):
    def laid_out(x):
        return x if layout == "HND" else x.transpose(1, 2) if layout == "NHD" else x.transpose(1, 2).flatten(0, 1)

    def attend(function, q, k, v, **options):
        if layout == "packed":
            options |= {f"cu_seqlens_{side}": bounds([x.shape[2]] * 2, device) for side, x in (("q", q), ("k", k))}
        else:
            options["tensor_layout"] = layout
        return function(*map(laid_out, (q, k, v)), backend="torch", **options)

    def in_parts(q, k, v, sinks):
        pieces = zip(k.split([4, 0, 9], 2), v.split([4, 0, 9], 2), (None, None, sinks), strict=True)
        parts = [attend(flash_with_lse, q, k, v, sinks=sinks) for k, v, sinks in pieces]
        return merged(parts, tensor_layout=layout.replace("packed", "HND"))

    inputs = [*qkv(device, dim=8, dtype=torch.float64, grad=True), *randn((4,), device=device, grad=True)]
    got = with_gradients(in_parts, inputs)
    want = with_gradients(lambda *x: attend(oracle.attention, *x[:3], sinks=x[3]), inputs)
    torch.testing.assert_close(got, want)
    assert all(x.is_contiguous() for x in got[:2])


@pytest.mark.parametrize("infinity", [-torch.inf, torch.inf])
def test_empty_rows_are_not_read_and_make_no_nan(device, infinity):
    outs, lses = random_parts(device)
    want = with_gradients(lambda *x: merge(x[:3], x[3:]), outs + lses)
    with torch.no_grad():
        for out, lse in zip(outs, lses, strict=True):
            out[lse.isinf()], lse[lse.isinf()] = torch.nan, infinity
    with torch.autograd.set_detect_anomaly(True):  # fails on a NaN anywhere in the backward
        out, lse, *grads = with_gradients(lambda *x: merge(x[:3], x[3:]), outs + lses)
    assert_same_bits([out, lse, *grads], want)
    assert (lse[..., 0] == -torch.inf).all()
    assert not any(x[:, :, 0].any() for x in (out, *grads))
    assert_same_bits([out[:, :, 1], lse[:, :, 1]], [x[:, :, 1] for x in merge(outs[1:], lses[1:])])


def test_sums_are_taken_in_fp32_at_any_size_of_lse(device):
    outs, lses = random_parts(device, count=40, dtype=torch.bfloat16, grad=False)
    lses = [x - 250_000 for x in lses]
    out, lse = merge(outs, lses)
    want, want_lse = merge([x.double() for x in outs], lses)
    assert (out.dtype, lse.dtype, want_lse.dtype) == (torch.bfloat16, torch.float32, torch.float64)
    torch.testing.assert_close(out.double(), want, rtol=2**-8, atol=1e-6)
    torch.testing.assert_close(lse, want_lse.float())
    assert merge([outs[0].float(), outs[1]], lses[:2])[0].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("size", [0.0, 1e-7, 0.001, 60_000.0])
def test_parts_that_agree_give_their_value(device, dtype, size):
    (out,), lses = random_parts(device, 1, dtype=dtype, grad=False)[0], randn(*[(2, 3, 5)] * 40, device=device)
    out = out.sign() * size
    assert_same_bits(merge([out] * 40, lses)[0], out)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_merge_as_their_copies_do(device, view):
    outs, lses = random_parts(device, dtype=torch.float32, grad=False)
    views = view(*outs), [x[..., 0] for x in view(*(lse[..., None] for lse in lses))]
    got = merge(*views)
    torch.testing.assert_close(
        got, merge(*([x.clone(memory_format=torch.contiguous_format) for x in xs] for xs in views))
    )
    assert all(x.is_contiguous() for x in got)


@pytest.mark.parametrize("shape", [(0, 3, 5, 4), (2, 0, 5, 4), (2, 3, 0, 4)], ids=str)
def test_empty_work(device, shape):
    given = randn(shape, shape, shape[:3], shape[:3], device=device, grad=True)
    got = with_gradients(lambda *x: merge(x[:2], x[2:]), given)
    assert [x.shape for x in got] == [shape, shape[:3], *(x.shape for x in given)]


@pytest.mark.gpu
def test_a_captured_merge_follows_new_parts_and_empty_rows(device):
    outs, lses = random_parts(device, dtype=torch.bfloat16, grad=False)
    merge(outs, lses)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = merge(outs, lses)
    for x in *outs, *lses:
        x.copy_(x.flip(2))
    graph.replay()
    assert_same_bits(got, merge(outs, lses))


def test_one_part_is_copied(device):
    (out,), (lse,) = randn((2, 3, 5, 4), device=device), randn((2, 3, 5), device=device)
    got = merge([out], [lse])
    assert_same_bits(got, (out, lse))
    assert got[0].data_ptr() != out.data_ptr()


def test_bad_parts_raise():
    out, lse = torch.zeros(2, 3, 5, 4), torch.zeros(2, 3, 5)
    messages = []
    for outs, lses, layout in [
        ([], [], "HND"),
        ([out, out], [lse], "HND"),
        ([out], [lse], "BHSD"),
        ([out], [lse], "NHD"),
        ([out[0]], [lse[0]], "HND"),
        ([out[0, 0]], [lse], "HND"),
        ([out, out[:1]], [lse, lse], "HND"),
        ([out], [lse.int()], "HND"),
        ([out], [lse.to("meta")], "HND"),
    ]:
        with pytest.raises((TypeError, ValueError)) as caught:
            merge(outs, lses, tensor_layout=layout)
        messages.append(f"{caught.typename}: {caught.value}".replace("torch.", ""))
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: outs has 0 tensors and lses 0; they must have as many, and at least one
ValueError: outs has 2 tensors and lses 1; they must have as many, and at least one
ValueError: tensor_layout is 'BHSD'; it must be one of 'HND', 'NHD'
ValueError: lses[0] has shape (2, 3, 5); it must be (batch, heads, tokens) of the NHD outs = (2, 5, 3)
ValueError: lses[0] has shape (3, 5); it must be (heads, tokens) of the packed outs = (5, 3)
ValueError: outs[0] has shape (5, 4); it must have 4 dimensions, or 3 if it is packed
ValueError: outs[1] has shape (1, 3, 5, 4); it must be that of outs[0] = (2, 3, 5, 4)
TypeError: lses[0] has dtype int32; it must be one of float16, bfloat16, float32, float64
ValueError: lses[0] is on meta; it must be on the device of outs[0], cpu""",
    )


class Merge(torch.nn.Module):
    def forward(self, outs, lses):
        return merge(outs, lses)


def test_compiles_with_gradients(device):
    torch.compiler.reset()
    # On a CPU, Inductor would need a C++ compiler.
    compiled = torch.compile(
        merge, fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for tokens in 5, 9:
        outs, lses = random_parts(device, tokens=tokens, dtype=torch.float32)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            got = with_gradients(lambda *x: compiled(x[:3], x[3:]), outs + lses)
        torch.testing.assert_close(got, with_gradients(lambda *x: merge(x[:3], x[3:]), outs + lses))


def test_exports(device):
    shapes = [[{2: Dim("tokens")}] * 3] * 2
    program = torch.export.export(Merge(), tuple(random_parts(device, grad=False)), dynamic_shapes=shapes)
    assert torch.ops.attn.merge.default in [node.target for node in program.graph.nodes]
    other = random_parts(device, tokens=11, grad=False)
    torch.testing.assert_close(program.run_decompositions().module()(*other), merge(*other))
