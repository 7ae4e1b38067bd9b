"""Windows, softcap, ALiBi and sinks, alone and with every other option, on every back end."""

import pytest
import torch

from .cases import (
    DIM,
    L1_LIMITS,
    attend_with_lse,
    check,
    check_keys_seen,
    each_align,
    every_option,
    every_precision,
    on_gpu,
    random_qkv,
    reference,
    relative_l1,
    two_precisions,
    uniform,
)

pytestmark = [every_precision, pytest.mark.thinned]

# (batch, heads, kv_heads, q_len, k_len). With many tiles, each block of a CUDA kernel takes one after another.
each_size = pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((1, 2, 1, 203, 333), id="203x333"),
        on_gpu((2, 4, 2, 1, 777), id="1x777"),
        on_gpu((2, 4, 2, 707, 259), id="707x259"),
        on_gpu((3, 24, 6, 1501, 1733), id="many_tiles"),
    ],
)


def sized_qkv(device, sizes):
    batch, heads, kv_heads, q_len, k_len = sizes
    return random_qkv(device, q_len, k_len, DIM, batch=batch, heads=heads, kv_heads=kv_heads)


@each_size
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"window_size": (150, 37)}, id="both_sides"),
        on_gpu({"window_size": (300, 99), "is_causal": True}, id="causal"),
        on_gpu({"window_size": (129, -1)}, id="left"),
        on_gpu({"window_size": (-1, 200), "align": "top_left"}, id="right_top_left"),
    ],
)
def test_window(backend, precision, device, sizes, options):
    check(*sized_qkv(device, sizes), backend, precision, **options)


@each_align
@pytest.mark.parametrize("window", [(16, 150), (0, 0), (7, 0)], ids=lambda window: "{}_{}".format(*window))
def test_window_equals_its_mask(backend, precision, device, window, align):
    inputs = random_qkv(device, 300, 100, DIM)
    diagonal = -200 if align == "bottom_right" else 0
    mask = torch.ones(300, 100, dtype=torch.bool, device=device).triu(diagonal - window[0]).tril(diagonal + window[1])
    how = {"backend": backend, "precision": precision}
    windowed = attend_with_lse(*inputs, window_size=window, align=align, **how)
    masked = attend_with_lse(*inputs, attn_mask=mask, **how)
    assert relative_l1(windowed[0], masked[0].double()) <= L1_LIMITS[precision][0]
    assert torch.equal(windowed[1][0, 0].isfinite(), mask.any(1))
    assert torch.equal(masked[1][0, 0].isfinite(), mask.any(1))
    check_keys_seen(*inputs, backend, precision, window_size=window, align=align)


def test_window_edges_one_key_from_those_of_tiles(backend, precision, device):
    """On each side, for a tile's first row and for its last. The diagonal lies on a corner of the tiles."""
    inputs = random_qkv(device, 130, 130 + 256, DIM)
    for window in (129, 0), (128, 1), (127, 126), (126, 127):
        check_keys_seen(*inputs, backend, precision, window_size=window)


@pytest.mark.gpu
@each_align
@pytest.mark.parametrize(("q_len", "k_len"), [(640, 640), (577, 901), (901, 450)])
def test_window_edges_near_those_of_tiles(backend, precision, device, q_len, k_len, align):
    inputs = random_qkv(device, q_len, k_len, DIM)
    sides = [-1, 0, 1, 63, 64, 127, 128, 129, 191, 192, 320, 2**31 - 1, 2**62]
    for left in sides:
        for right in sides[::3]:
            check_keys_seen(*inputs, backend, precision, window_size=(left, right), align=align)
            check_keys_seen(*inputs, backend, precision, window_size=(right, left), align=align)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_window_with_tiles_on_its_left_edge_alone(backend, precision, device, dim):
    """ptxas 12.8 has made code for the left edge that worked only after a tile on the right one."""
    inputs = random_qkv(device, 640, 640, dim)
    check(*inputs, backend, precision, window_size=(150, -1))
    check_keys_seen(*inputs, backend, precision, window_size=(150, -1))


@each_size
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"softcap": 1.5, "is_causal": True}, id="1.5_causal"),
        on_gpu({"softcap": 50.0}, id="50"),
        on_gpu({"softcap": 2.0, "scale": -0.1}, id="negative_scale"),
    ],
)
def test_softcap(backend, precision, device, sizes, options):
    check(*sized_qkv(device, sizes), backend, precision, **options)


@two_precisions
@pytest.mark.parametrize(("softcap", "scale"), [(1e-30, None), (1e30, None), (3.0, 0.0)], ids=["tiny", "huge", "flat"])
def test_softcap_at_its_limits(backend, precision, device, softcap, scale):
    check(*random_qkv(device, 40, 150, DIM), backend, precision, softcap=softcap, scale=scale, is_causal=True)


def test_softcap_of_scores_far_beyond_it(backend, precision, device):
    q, k, v = random_qkv(device, 40, 150, DIM)
    q[..., 0], k[..., 0] = 1e4, k[..., 0].sign() * 1e4
    check(q, k, v, backend, precision, softcap=30.0)


@each_size
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="full"),
        on_gpu({"is_causal": True}, id="causal"),
        on_gpu({"align": "top_left"}, id="top_left"),
    ],
)
def test_alibi(backend, precision, device, sizes, options):
    slopes = 2 ** (-8 * uniform(device, *sizes[:2]))
    check(*sized_qkv(device, sizes), backend, precision, alibi_slopes=slopes, **options)


@two_precisions
@pytest.mark.parametrize("form", ["heads_only", "bf16", "fp64", "strided", "negative"])
def test_forms_of_slopes_and_sinks(backend, precision, device, form):
    values = uniform(device, 4, 2).T / 8
    slopes = {
        "heads_only": values[0, :2],
        "bf16": values[:, :2].bfloat16(),
        "fp64": values[:, :2].double(),
        "strided": values[:, ::2],
        "negative": -values[:, :2],
    }[form]
    inputs = random_qkv(device, 30, 140, DIM, batch=2, heads=2, kv_heads=1)
    check(*inputs, backend, precision, alibi_slopes=slopes)
    check(*inputs, backend, precision, sinks=(values * 40).to(slopes.dtype)[0, ::2])


@pytest.mark.gpu
def test_alibi_far_along_a_sequence(backend, precision, device):
    """A bias split into a term for the query and one for the key would lose the scores' low bits here."""
    slopes = torch.tensor([0.7071, 0.003], device=device)
    check(*random_qkv(device, 200, 100_001, DIM, heads=2), backend, precision, alibi_slopes=slopes, is_causal=True)


@each_size
@pytest.mark.parametrize("is_causal", [on_gpu(False, id="full"), pytest.param(True, id="causal")])
def test_sinks(backend, precision, device, sizes, is_causal):
    sinks = 2 + 6 * uniform(device, sizes[1])
    check(*sized_qkv(device, sizes), backend, precision, sinks=sinks, is_causal=is_causal)


def test_sinks_far_from_the_scores(backend, precision, device):
    """The first 20 rows see no key. V has a center, which must shrink with the rest."""
    q, k, v = random_qkv(device, 60, 40, DIM, heads=5)
    sinks = torch.tensor([-torch.inf, -1e30, -200.0, 3.0, 30.0], device=device)
    check(q, k, v + 6, backend, precision, sinks=sinks, is_causal=True)
    out, lse = attend_with_lse(q, k, v, sinks=sinks.fill_(1e30), is_causal=True, backend=backend, precision=precision)
    assert not out.any()
    torch.testing.assert_close(lse, torch.full_like(lse, 1e30))


@pytest.mark.parametrize("option", ["softcap", "sinks"])
def test_an_offset_in_k_is_added_back(backend, precision, device, option):
    q, k, v = random_qkv(device, 64, 200, DIM, heads=2, kv_heads=1)
    options = {"softcap": 4.0} if option == "softcap" else {"sinks": torch.full((2,), 5.0, device=device)}
    _, lse = check(q, k + 3, v, backend, precision, **options)
    assert (lse - reference(q, k + 3, v, **options)[1]).abs().max() < (0.06 if precision == "fp8" else 0.03)


@each_size
@pytest.mark.parametrize("form", ["dense", "packed"])
def test_every_option_at_once(backend, precision, device, form, sizes):
    inputs, options = every_option(device, form, sizes)
    check(*inputs, backend, precision, **options)


@pytest.mark.precisions("exact", "int8")
@pytest.mark.parametrize("softcap", [torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max])
def test_the_smallest_and_the_largest_softcap(backend, precision, device, softcap):
    q, k, v = random_qkv(device, 20, 200, DIM)
    check(q, k + 1, v, backend, precision, softcap=softcap)
