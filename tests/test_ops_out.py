"""sage_out, and the overlap check behind it."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_attn_ops
from torch_attn_ops import dispatch, explain, sage, sage_out
from torch_attn_ops.meta.overlap import Footprint, check_overlap, overlap

from .ops_helpers import bounds, qkv, randn


@pytest.fixture(params=["eager", "static", "dynamic"])
def wrap(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, dynamic=request.param == "dynamic")


def test_out_with_any_strides(device, precision):
    q, k, v = qkv(device)
    expected = sage(q, k, v, precision=precision, is_causal=True)
    guarded = torch.full((2, 4, 9, 130), 7.0, device=device, dtype=q.dtype)
    for out in torch.full_like(q, torch.nan), q.new_empty(64, 9, 4, 2).permute(3, 2, 1, 0), guarded[..., 1:-1:2], q:
        assert torch.ops.attn.sage_out(q, k, v, out, precision=precision, is_causal=True) is out
        assert torch.equal(out, expected)
    assert (guarded[..., ::2] == 7).all()


@pytest.mark.parametrize("step", [1, 2], ids=["in place", "through a copy"])
def test_out_from_inference_mode(device, backend, step):
    q, k, v = (x[:1, :1] for x in qkv(device))
    with torch.inference_mode():
        out = q.new_zeros(1, 1, 9, 64 * step)[..., ::step]
    assert torch.equal(sage_out(q, k, v, out, backend=backend), sage(q, k, v, backend=backend))


def test_packed_into_q(device):
    q, k, v = randn(*[(12, 2, 8)] * 3, device=device)
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds([1, 6, 3], device))
    expected = sage(q, k, v, **lengths)
    assert torch.equal(sage_out(q, k, v, q, **lengths), expected)


@pytest.mark.parametrize("slot", [0, 1])
def test_into_the_q_slice_of_a_fused_buffer(device, wrap, slot):
    def attend(fused):
        q, k, v = fused[:, :, slot], fused[:, :, 1 - slot], fused[:, :, 2]
        sage_out(q, k, v, q, tensor_layout="NHD")

    run = wrap(attend)
    for tokens, heads in (11, 4), (17, 5):
        (fused,) = randn((2, tokens, 3, heads, 64), device=device, dtype=torch.bfloat16)
        expected = fused.clone()
        expected[:, :, slot] = sage(fused[:, :, slot], fused[:, :, 1 - slot], fused[:, :, 2], tensor_layout="NHD")
        run(fused)
        assert torch.equal(fused, expected)


def test_q_is_written_without_a_copy(device, wrap, monkeypatch):
    written = []
    monkeypatch.setattr(dispatch, "forward", lambda call, tensors, out, lse: written.append(out.data_ptr()))
    q, k, v = qkv(device)
    wrap(lambda q, k, v: sage_out(q, k, v, q))(q, k, v)
    assert written == [q.data_ptr()]


def test_out_that_is_q_shifted(device, wrap):
    def attend(buffer, k, v):
        return sage_out(buffer[:, :, :-3], k, v, buffer[:, :, 3:])

    buffer, k, v = qkv(device, 700)
    expected = torch.cat([buffer[:, :, :3], sage(buffer[:, :, :-3], k, v)], 2)
    assert torch.equal(wrap(attend)(buffer, k, v), expected[:, :, 3:])
    assert torch.equal(buffer, expected)


def test_out_that_is_q_with_its_heads_and_batch_swapped(device):
    q, k, v = randn((3, 3, 600, 64), (3, 3, 1500, 64), (3, 3, 1500, 64), device=device, dtype=torch.bfloat16)
    expected = sage(q, k, v)
    assert torch.equal(sage_out(q, k, v, q.transpose(0, 1)), expected)


@pytest.mark.parametrize(
    ("choose_out", "message"),
    [
        (lambda x: x[:, :, 8:16], "out overlaps k"),
        (lambda x: x[:, :, 23:31], "out overlaps v"),
        (lambda x: x[:, :, 31:].expand(-1, -1, 8, -1), "overlaps itself"),
    ],
)
def test_overlap_raises_and_writes_nothing(device, wrap, choose_out, message):
    (buffer,) = randn((2, 3, 32, 64), device=device, dtype=torch.bfloat16)
    before = buffer.clone()
    with pytest.raises((ValueError, RuntimeError), match=message):  # the compiler wraps the ValueError
        wrap(lambda x: sage_out(x[:, :, :8], x[:, :, 8:16], x[:, :, 16:24], choose_out(x)))(buffer)
    assert torch.equal(buffer, before)


def test_bad_out_raises(device):
    q, k, v = qkv(device)
    with pytest.raises(ValueError, match=r"out has shape \(2, 4, 8, 64\); it must be \(2, 4, 9, 64\)"):
        sage_out(q, k, v, q[:, :, :8].clone())
    with pytest.raises(TypeError, match=r"out has dtype torch\.float32"):
        sage_out(q, k, v, q.float())
    with pytest.raises(ValueError, match="out overlaps attn_mask"):
        sage_out(q, k, v, q, attn_mask=q[..., :13])
    with pytest.raises(ValueError, match="v requires grad"):
        sage_out(q, k, v.requires_grad_(), q)
    with pytest.raises(ValueError, match="out requires grad"):
        sage_out(q, k, k, q.clone().requires_grad_())


def test_under_autocast_out_may_have_the_dtype_that_q_came_in(device):
    q, k, v = qkv(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        expected = sage(q, k, v)
        assert explain(sage_out, q, k, v, q).call.dtype == torch.bfloat16
        assert torch.equal(sage_out(q, k, v, q), expected.float())
        with pytest.raises(ValueError, match="out is on meta"):
            sage_out(q, k, v, q.to("meta"))
        with pytest.raises(ValueError, match="out overlaps attn_mask"):
            sage_out(q, k, v, q, attn_mask=q[..., :13])
        with pytest.raises(ValueError, match="out overlaps k"):
            sage_out(k, k, v, k)


def test_autograd_notices_the_write(device):
    q, k, v = qkv(device)
    loss = (q * torch.ones_like(q, requires_grad=True)).sum()
    sage_out(q, k, v, q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


FOOTPRINTS = st.builds(
    Footprint, st.just(0), st.integers(0, 40), st.sampled_from([1, 2, 4]), triples(0, 4), triples(0, 20)
)


def bytes_of(x):
    starts = (sum(map(int.__mul__, index, x.strides)) for index in itertools.product(*map(range, x.shape)))
    return [x.address + start * x.itemsize + byte for start in starts for byte in range(x.itemsize)]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(FOOTPRINTS, FOOTPRINTS)
def test_overlap_is_exact(a, b):
    assert overlap(a, b) == bool(set(bytes_of(a)) & set(bytes_of(b)))
    if len(set(bytes_of(a))) == len(bytes_of(a)):
        assert not check_overlap(a, {"q": a})
    else:
        with pytest.raises(ValueError, match="overlaps itself"):
            check_overlap(a, {"q": a})


@pytest.mark.parametrize("staged", [False, True])
def test_compiled_out_may_be_a_view_of_an_input_that_has_an_offset(device, staged):
    def attend(pair):
        if staged:
            torch_attn_ops.sage_staged_out(q, form, v, pair[0])
        else:
            torch_attn_ops.sage_out(q, k, v, pair[0])

    torch.compiler.reset()
    q, k, v = qkv(device)
    form, (got, want) = torch_attn_ops.quantize_k(k), [q.new_zeros(3, 2, *q.shape) for _ in range(2)]
    attend(want[1])
    torch.compile(attend, fullgraph=True)(got[1])
    assert want.any()
    assert torch.equal(got, want)
