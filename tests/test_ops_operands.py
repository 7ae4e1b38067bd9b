"""What dispatch hands to a kernel back end: all that its contract promises, with no needless copy."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from torch_attn_ops import flash, fp8, quantize_k, quantize_q, quantize_v, sage_out, sage_staged
from torch_attn_ops.backends import torch as plain
from torch_attn_ops.dispatch import choice, run

from .ops_helpers import bounds, qkv, randn


@pytest.fixture
def given(monkeypatch):
    """The arguments of the last call to a mock of a kernel back end, which passes the work on to `torch`."""
    given = SimpleNamespace()

    def forward(call, device, tensors, out, lse, remainder):
        given.tensors, given.out = tensors, out
        plain.forward(call, device, tensors, out, lse, remainder)

    def stage(staging, device, sources, form):
        given.sources = sources
        plain.stage(staging, device, sources, form)

    def choose(job, saves):
        chosen = choice.choose(job, saves)
        return dataclasses.replace(chosen, call=dataclasses.replace(chosen.call, backend="mock"))

    monkeypatch.setattr(run, "choose", choose)
    monkeypatch.setattr(run, "backend_named", lambda name: SimpleNamespace(forward=forward, stage=stage))
    return given


def has_aligned_rows(x):
    return x.stride(-1) == 1 and not any(n % 16 for n in (x.data_ptr(), *(s * x.itemsize for s in x.stride()[:-1])))


def is_dense(x, dtype=torch.float32):
    return x.dtype == dtype and x.is_contiguous()


@pytest.mark.parametrize("dim", [1, 20, 63])
def test_odd_rows_are_padded_and_broadcasts_stay(given, dim):
    q, k, v = randn((2, 4, 5, dim), (1, 1, 7, dim), (2, 2, 7, 1), device="cpu", dtype=torch.float16)
    inputs = q, k.expand(2, 2, 7, dim), v.expand(2, 2, 7, dim)
    out = flash(*inputs)
    assert all(map(has_aligned_rows, (*given.tensors[:3], given.out)))
    assert given.tensors.k.stride()[:2] == (0, 0)
    assert all(map(torch.equal, (*given.tensors[:3], given.out), (*inputs, out)))
    assert out.is_contiguous()


def test_aligned_rows_are_not_copied(given):
    q, k, v = (x[..., :20] for x in qkv("cpu", q_len=1))
    q = q.as_strided(q.shape, (256, 64, 3, 1))
    sage_out(q, k, v, q)
    assert [x.data_ptr() for x in (*given.tensors[:3], given.out)] == [x.data_ptr() for x in (q, k, v, q)]
    assert all(map(has_aligned_rows, (given.tensors.q, given.out)))


def test_options_come_in_one_form(given):
    used, slopes, sinks = torch.tensor([[9, 0], [4, 0]])[:, 0], torch.rand(4).half(), torch.rand(8).double()[::2]
    options = {"seqused_q": used.int().repeat_interleave(2)[::2], "seqused_k": used, "alibi_slopes": slopes}
    options |= {"sinks": sinks, "attn_mask": torch.rand(13).expand(4, 9, 13), "v_descale": torch.ones(1).expand(2, 2)}
    fp8(*qkv("cpu", dtype=torch.float8_e4m3fn), **options)
    got = given.tensors
    assert [(is_dense(x, torch.int32), x.tolist()) for x in (got.seqused_q, got.seqused_k)] == [(True, [9, 4])] * 2
    torch.testing.assert_close((got.alibi_slopes, got.sinks), (slopes.float().expand(2, 4), sinks.float()))
    assert all(map(is_dense, (got.sinks, got.v_descale)))
    assert (got.attn_mask.shape, got.attn_mask.data_ptr()) == ((1, 1, 1, 13), options["attn_mask"].data_ptr())


def test_an_unchecked_length_does_not_wrap_around(given, monkeypatch):
    monkeypatch.setattr("torch_attn_ops.ops.inner.check_lengths", lambda call, tensors: None)
    lengths = bounds([4, 2**32], "cpu", torch.int64)
    flash(*randn(*[(9, 1, 8)] * 3, device="cpu"), cu_seqlens_q=lengths, cu_seqlens_k=lengths)
    assert is_dense(given.tensors.cu_seqlens_k, torch.int32)
    assert given.tensors.cu_seqlens_k[2] >= 9


def test_forms_get_the_batch_and_keep_their_data(given):
    q, k, v = qkv("cpu")
    keys, values = ([x[:1, 1:] for x in form] for form in (quantize_k(k), quantize_v(v)))
    queries = [x.mT.contiguous().mT for x in quantize_q(q)]
    sage_staged(queries, keys, values)
    for data, form in zip(given.tensors, given.tensors.staged, strict=False):
        assert data is form.data
        assert has_aligned_rows(data)
        assert data[0, 0].is_contiguous()
        assert all(len(x) == 2 for x in form)
        assert all(is_dense(x) and x.data_ptr() % 16 == 0 for x in form[1:])
    assert (given.tensors.k.data_ptr(), given.tensors.v.data_ptr()) == (keys[0].data_ptr(), values[0].data_ptr())


def test_sources_come_in_one_form(given):
    k, weight, mean, angles = randn((2, 5, 3, 20), (20,), (1, 3, 20), (4, 5), device="cpu", dtype=torch.bfloat16)
    options = {"norm_eps": 1e-6, "norm_weight": weight, "mean": mean, "seqused_k": torch.tensor([4, 0])}
    quantize_k(k, tensor_layout="NHD", cos=angles.T, sin=angles.T.contiguous().float(), **options)
    x, *others = got = given.sources
    assert has_aligned_rows(x)
    assert torch.equal(x, k.transpose(1, 2))
    assert [tuple(x.shape) for x in others] == [(3, 20), (2, 5, 4), (2, 5, 4), (2, 3, 20), (2, 3, 5)]
    assert all(x.dtype == torch.float32 and x.stride(-1) == 1 for x in others)
    assert got.cos.stride() == got.sin.stride()
    assert got.mean.is_contiguous()
    assert got.shares[:, 2].tolist() == [[0.25] * 4 + [0], [0] * 5]
