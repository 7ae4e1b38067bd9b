"""Dropout on every back end. Each is held to the one mask that the seed defines, so they all drop the same entries."""

import pytest
import torch

from .cases import (
    DIM,
    assert_same_bits,
    attend_with_lse,
    check,
    check_keys_seen,
    every_precision,
    on_gpu,
    random_packed,
    random_qkv,
    two_precisions,
)

pytestmark = [every_precision, pytest.mark.thinned]

each_size = pytest.mark.parametrize(
    ("batch", "heads", "q_len", "k_len", "options"),
    [
        pytest.param(2, 2, 75, 205, {}, id="75x205"),
        on_gpu(2, 4, 1, 511, {}, id="1x511"),
        on_gpu(2, 4, 384, 512, {"is_causal": True}, id="384x512_causal"),
        on_gpu(2, 4, 707, 459, {"window_size": (150, 37)}, id="707x459_window"),
        on_gpu(5, 24, 601, 499, {}, id="many_tiles"),
    ],
)


@each_size
def test_the_seed_decides_which_entries_are_dropped(backend, precision, device, batch, heads, q_len, k_len, options):
    inputs = random_qkv(device, q_len, k_len, DIM, batch=batch, heads=heads, kv_heads=heads // 2)
    check_keys_seen(*inputs, backend, precision, dropout_p=0.3, **options)


def test_packed_entries_count_from_their_sequences_start(backend, precision, device):
    inputs, lengths = random_packed(device, [5, 0, 203, 30], [37, 3, 259, 130])
    check_keys_seen(*inputs, backend, precision, dropout_p=0.3, **lengths)


@each_size
def test_dropout(backend, precision, device, batch, heads, q_len, k_len, options):
    q, k, v = random_qkv(device, q_len, k_len, DIM, batch=batch, heads=heads, kv_heads=heads // 2)
    v[..., ::8] += 6  # these channels have a center, of which only the kept weights' share belongs in the output
    check(q, k, v, backend, precision, dropout_p=0.3, **options)


@two_precisions
@pytest.mark.parametrize("dropout_p", [1e-9, 0.999])
def test_shares_near_zero_and_one(backend, precision, device, dropout_p):
    check_keys_seen(*random_qkv(device, 70, 200, DIM), backend, precision, dropout_p=dropout_p)


@pytest.mark.precisions("int8_fp8")
def test_weights_too_small_for_fp8_leave_both_sums(backend, precision, device):
    q, k, v = (torch.zeros_like(x) for x in random_qkv(device, 4, 16384, DIM))
    q[..., 0], k[:, :, -1, 0] = 1, 13
    out, _ = attend_with_lse(q, k, v + 1, scale=1.0, dropout_p=1e-9, backend=backend, precision=precision)
    torch.testing.assert_close(out, torch.ones_like(out), atol=0.01, rtol=0)


@two_precisions
def test_each_call_draws_a_new_mask_and_lse_ignores_it(backend, precision, device):
    inputs, options = random_qkv(device, 20, 140, DIM), {"dropout_p": 0.5, "backend": backend, "precision": precision}
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(attend_with_lse(*inputs, **options))
    out, lse = attend_with_lse(*inputs, **options)
    assert_same_bits(*results)
    assert (out != results[0][0]).any(-1).all()
    assert_same_bits(lse, results[0][1])
