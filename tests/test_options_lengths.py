"""Packed sequences and `seqused`, on every back end."""

import pytest
import torch

from torch_attn_ops import flash, sage_out
from torch_attn_ops.backends.torch import parts
from torch_attn_ops.meta import lengths as length_checks

from .cases import (
    DIM,
    assert_right,
    assert_same_bits,
    attend_with_lse,
    check,
    check_keys_seen,
    every_precision,
    on_gpu,
    random_packed,
    random_qkv,
    reference,
    relative_l1,
    sage_precisions,
    surrounded,
    two_precisions,
    uniform,
)
from .layouts import MANY, ragged, replaced
from .ops_helpers import bounds, randn

pytestmark = [every_precision, pytest.mark.thinned]

each_batch = pytest.mark.parametrize(
    ("q_lens", "k_lens", "heads"),
    [
        pytest.param([3, 0, 203, 64], [130, 5, 259, 0], 1, id="four"),
        on_gpu([2500, 1, 1300], [2500, 3000, 77], 8, id="long"),
        on_gpu(MANY[:70], MANY[70:], 8, id="many_tiles"),
    ],
)
each_reach = pytest.mark.parametrize(
    "reach",
    [
        on_gpu({}, id="full"),
        pytest.param({"is_causal": True}, id="causal"),
        on_gpu({"is_causal": True, "align": "top_left"}, id="top_left"),
        on_gpu({"window_size": (150, 20)}, id="window"),
    ],
)
each_form = pytest.mark.parametrize("form", ["packed", "dense_seqused", "packed_seqused"])


@each_batch
@each_reach
@each_form
@pytest.mark.usefixtures("poisoned_allocations")
def test_sequences_of_their_own_lengths(backend, precision, device, form, reach, q_lens, k_lens, heads):
    inputs, options, _ = ragged(device, form, q_lens, k_lens, heads)
    check(*inputs, backend, precision, **options, **reach)


@each_batch
@each_reach
def test_each_packed_row_sees_exactly_its_keys(backend, precision, device, reach, q_lens, k_lens, heads):
    inputs, options, _ = ragged(device, "packed", q_lens, k_lens, heads)
    check_keys_seen(*inputs, backend, precision, **options, **reach)


@two_precisions
@pytest.mark.parametrize("side", "qk")
def test_seqused_on_one_side(backend, precision, device, side):
    used = torch.tensor([129, 0, 150, 0, 7], device=device)[::2]
    check(*random_qkv(device, 150, 150, DIM, batch=3), backend, precision, is_causal=True, **{f"seqused_{side}": used})


@two_precisions
def test_rows_before_the_first_sequence(backend, precision, device):
    inputs, _ = random_packed(device, [300], [300])
    lengths = {"cu_seqlens_q": torch.tensor([70, 90, 280]), "cu_seqlens_k": torch.tensor([131, 140, 300])}
    check(*inputs, backend, precision, **{name: x.to(device) for name, x in lengths.items()})


@two_precisions
@pytest.mark.parametrize("hidden", [False, -torch.inf], ids=["bool", "-inf"])
def test_seqused_with_a_key_mask(backend, precision, device, hidden):
    """The second sequence's mask shows only keys that it does not use."""
    inputs, options, owners = ragged(device, "dense_seqused", [20, 9, 20], [200, 100, 131])
    shown = uniform(device, 3, 1, 1, 205) > 0.3
    shown[1, ..., :100] = False
    mask = shown if hidden is False else torch.where(shown, 0, hidden).bfloat16()
    inputs = replaced(inputs, owners, lambda owner: owner < 0, lambda x: x * torch.nan)
    check(*inputs, backend, precision, attn_mask=mask, **options)


@each_form
def test_nan_outside_the_sequences_changes_nothing(backend, precision, device, form):
    clean, options, owners = ragged(device, form, [5, 0, 70, 3], [131, 9, 17, 127])  # whose tile has one row to spare
    results = []
    for filler in 0, torch.nan:
        filled = replaced(clean, owners, lambda owner: owner < 0, lambda x, filler=filler: torch.full_like(x, filler))
        results.append(attend_with_lse(*filled, is_causal=True, backend=backend, precision=precision, **options))
    assert_same_bits(*results)
    assert not results[1][0][owners[0] < 0].any()


@pytest.mark.parametrize("form", ["packed", on_gpu("dense_seqused"), on_gpu("packed_seqused")])
@pytest.mark.parametrize(
    ("q_lens", "k_lens", "heads"),
    [pytest.param([9, 70, 11], [30, 131, 10], 1, id="three"), on_gpu(MANY[:70], MANY[70:], 8, id="many_tiles")],
)
def test_no_sequence_changes_a_bit_of_another(backend, precision, device, form, q_lens, k_lens, heads):
    inputs, options, owners = ragged(device, form, q_lens, k_lens, heads)
    options |= {"is_causal": True, "backend": backend, "precision": precision}
    watched = (owners[0] % 2 == 1) & (owners[0] >= 0)

    def results(inputs):
        out, lse = attend_with_lse(*inputs, **options)
        return out[watched], lse.mT[watched]

    want = results(inputs)
    for factor in torch.nan, torch.inf, 1e4:
        got = results(replaced(inputs, owners, lambda owner: owner % 2 == 0, lambda x, factor=factor: x * factor))
        assert all(map(torch.equal, got, want)), f"the others were multiplied by {factor}"


def test_no_sequence_reaches_another_in_a_capture_on_the_torch_back_end(device, precision, monkeypatch):
    monkeypatch.setattr(parts, "is_capturing", lambda device: True)
    (q, k, v), lengths = random_packed(device, [9, 11, 10], [9, 11, 10], 16, heads=2, dtype=torch.float32)
    k[:9] = v[:9] = torch.nan
    k[20:], v[20:] = k[20:] * 1e4, v[20:] * 1e4
    how = {"backend": "torch", "precision": precision, "tensor_layout": "NHD"}
    alone = attend_with_lse(q[None, 9:20], k[None, 9:20], v[None, 9:20], **how)[0]
    assert relative_l1(attend_with_lse(q, k, v, **lengths, **how)[0][9:20], alone[0]) < 1e-3


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(
    ("q_lens", "k_lens"),
    [([0, 1, 0, 1], [4, 3, 0, 5]), ([2, 3], [0, 0]), ([0, 0], [2, 3]), ([], [])],
    ids=["some", "no_keys", "no_queries", "no_sequences"],
)
def test_empty_sequences(backend, precision, device, q_lens, k_lens):
    inputs, lengths = random_packed(device, q_lens, k_lens, trailing=3, heads=2)
    check(*inputs, backend, precision, **lengths)


@pytest.mark.gpu
def test_80000_packed_sequences(backend, precision, device):
    inputs, lengths = random_packed(device, [4] * 80_000, [4] * 80_000, 64)
    out, lse = attend_with_lse(*inputs, is_causal=True, backend=backend, precision=precision, **lengths)
    out, *dense = (x.view(80_000, 1, 4, 64) for x in (out, *inputs))
    assert_right(out, lse.view(80_000, 1, 4), *dense, precision, is_causal=True)


@pytest.mark.parametrize(("sequences", "packed"), [(65_536, False), (80_000, True)])
def test_gradients_of_very_many_sequences(device, sequences, packed):
    inputs = randn(*[(sequences, 4, 1, 8)] * 3, device=device, grad=True)
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds([4] * sequences, device)) if packed else {}
    given = [x.flatten(0, 1) for x in inputs] if packed else inputs
    out = flash(*given, tensor_layout="NHD", is_causal=True, backend="torch", **lengths).view_as(inputs[0])
    expected = reference(*inputs, tensor_layout="NHD", is_causal=True)[0].float()
    ours, theirs = ([x, *torch.autograd.grad(x, inputs, inputs[0])] for x in (out, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.fixture
def unchecked_lengths(monkeypatch):
    """On the CPU too, lengths reach the back end as they do on a GPU."""
    monkeypatch.setattr(length_checks, "_check_side", lambda *arguments: None)


@pytest.mark.usefixtures("unchecked_lengths")
@pytest.mark.parametrize("huge", [2**31 - 1, 2**40], ids=["int32", "int64"])
@pytest.mark.parametrize("form", ["dense", "packed"])
def test_lengths_beyond_their_tensors_are_clamped(backend, precision, device, form, huge):
    def options(cu_seqlens, seqused):
        given = {"seqused": seqused} | ({"cu_seqlens": cu_seqlens} if form == "packed" else {})
        dtype = torch.int32 if huge < 2**31 else torch.int64
        return {
            f"{name}_{side}": torch.tensor(x, dtype=dtype, device=device) for name, x in given.items() for side in "qk"
        }

    inputs = random_packed(device, [210], [210])[0] if form == "packed" else random_qkv(device, 70, 70, DIM, batch=3)
    views = [surrounded(x, torch.nan)[1] for x in inputs]
    bad = options([-huge, 70, 140, huge], [huge, -huge, 71])
    got = attend_with_lse(*views, is_causal=True, backend=backend, precision=precision, **bad)
    assert_right(*got, *inputs, precision, is_causal=True, **options([0, 70, 140, 210], [70, 0, 70]))


@sage_precisions
@pytest.mark.usefixtures("unchecked_lengths")
@pytest.mark.parametrize(
    "cu_seqlens",
    [[0, 200, 0, 200, 0, 200], [200, 150, 100, 50, 0, -50], [2**31 - 1, -(2**31), 2**31 - 1, 7, -1, 201]],
    ids=["overlapping", "falling", "wrapping"],
)
def test_lengths_that_fall_write_nothing_outside_out(backend, precision, device, cu_seqlens):
    inputs, good = random_packed(device, [40] * 5, [40] * 5)
    bad = torch.tensor(cu_seqlens, dtype=torch.int32, device=device)
    for sides in ["cu_seqlens_q"], ["cu_seqlens_k"], good:
        buffers, views = zip(*(surrounded(x, 7.0) for x in (*inputs, inputs[0])), strict=True)
        before = [buffer.clone() for buffer in buffers]
        sage_out(*views, is_causal=True, backend=backend, precision=precision, **good | dict.fromkeys(sides, bad))
        views[3].copy_(inputs[0])
        assert_same_bits(list(buffers), before)
    check(*inputs, backend, precision, is_causal=True, **good)


@sage_precisions
def test_packed_out_may_be_q(backend, precision, device):
    (q, k, v), options, _ = ragged(device, "packed", [70, 3, 200], [9, 140, 200])
    original = q.clone()
    sage_out(q, k, v, q, is_causal=True, backend=backend, precision=precision, **options)
    assert_right(q, None, original, k, v, precision, is_causal=True, **options)
