"""However the CUDA forward divides a call among its blocks, the result is right."""

import dataclasses
from functools import partial

import pytest
import torch

import torch_attn_ops as attn
from torch_attn_ops.backends.cuda import attention, schedule
from torch_attn_ops.backends.cuda.division import Cuts, Division, divide
from torch_attn_ops.backends.cuda.forward_variants import MaskKind, forward_variant
from torch_attn_ops.cli.shapes import parse
from torch_attn_ops.meta.device import Capabilities

from .cases import (
    DIM,
    assert_same_bits,
    attend,
    attend_with_lse,
    check,
    check_keys_seen,
    dense_call,
    every_option,
    every_precision,
    random_qkv,
    reference,
    relative_l1,
    two_precisions,
    uniform,
)
from .conftest import HAS_HOPPER
from .gradient_cases import check_gradients, dense

BLOCKS = 132
hopper = pytest.mark.gpu, pytest.mark.skipif(not HAS_HOPPER, reason="needs Hopper")
on_cuda = pytest.mark.parametrize("backend", [pytest.param("cuda", marks=hopper)], indirect=True)


def call_of(shape, **changes):
    s = parse(shape)
    q = torch.empty(s.batch, s.heads, s.q_len, s.head_dim, dtype=torch.bfloat16, device="meta")
    call = dense_call(q, q.new_empty(s.batch, s.kv_heads, s.k_len, s.head_dim), "exact")
    return dataclasses.replace(call, is_causal=s.is_causal, **changes)


def division_of(shape, **changes):
    call = call_of(shape, **changes)
    return divide(call, forward_variant(call, 90, MaskKind()), BLOCKS, cached_keys=32768)


def test_the_division_suits_the_shape():
    assert division_of("wan480") == division_of("llama8k") == division_of("1,44,576,128") == Division(3)
    assert division_of("1,8,2048,128") == Division(2)  # one wave, where tiles of three would leave a third idle
    assert division_of("1,2,256,128") == Division(1)
    assert division_of("32,8,256,128") == division_of("512,8,256,128") == Division(2)  # not three and one
    assert division_of("flux").cuts.tiles == 24 * 24 % BLOCKS
    assert division_of("1,4,64x65536,128").cuts.parts >= 16
    assert division_of("1,4,64x65536,128", layout="packed") == Division(3)
    assert division_of("1,4,64x65536,128", deterministic=True).cuts == Cuts()
    assert division_of("1,4,64x65536,128", window=(200, 0)).cuts == Cuts()


def test_heads_share_a_section_only_if_their_tiles_differ():
    def section_heads(shape):
        call, card = call_of(shape), Capabilities(torch.device("cpu"), "H100", 90, BLOCKS, 0, 50 << 20, None, None)
        return schedule.schedule(call, card, forward_variant(call, 90, MaskKind()))[0].section_heads

    assert (section_heads("32,8,256,128"), section_heads("32,8/2,384,128")) == (1, 4)
    assert section_heads("32,8,256,128,causal") == section_heads("32,8,320x256,128") > 100


@pytest.mark.parametrize("causal", ["", ",causal"])
@pytest.mark.parametrize("dim", [64, 256])
def test_cuts_fit_in_one_wave(dim, causal):
    for heads in 1, 3, 20, 131, 133:
        for tokens in "1x9000", "200", "3001", "700x100000", "20000x600":
            groups, cuts = division_of(f"1,{heads},{tokens},{dim}{causal}")
            tiles = heads * -(-int(tokens.partition("x")[0]) // (64 * groups))
            assert cuts == Cuts() or (cuts.jobs <= BLOCKS and cuts.parts_a_job < cuts.parts)
            assert cuts == Cuts() or cuts.tiles == (tiles - 1) % BLOCKS + 1


@pytest.fixture
def force(monkeypatch):
    """Makes the following calls use tiles of so many warpgroups, and cut the last five."""

    def force(groups, *parts):
        def forced(call, variant, *_):
            used = min(groups, variant.groups)
            tiles = call.batch * call.heads * -(-call.q_len // (64 * used))
            return Division(used, Cuts(min(tiles, 5), *parts) if parts else Cuts())

        monkeypatch.setattr(schedule, "divide", forced)
        attention._plan.cache_clear()

    yield force
    attention._plan.cache_clear()


WAYS = [(1,), (2,), (3, 2, 1), (2, 7, 1), (3, 8, 3), (1, 5, 4), (3, 24, 1)]  # the last has more parts than key tiles
MASKS = [{}, {"is_causal": True}, {"is_causal": True, "align": "top_left"}, {"window_size": (300, 100)}]


@on_cuda
@every_precision
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.usefixtures("poisoned_allocations")
def test_every_way_sees_each_key_once(backend, precision, device, force, dim):
    q, k, v = random_qkv(device, 330, 1500, dim, heads=4, kv_heads=2)
    sinks = uniform(device, 4) * 6
    for way in WAYS:
        force(*way)
        for mask in MASKS:
            first = check(q, k + 1, v, backend, precision, sinks=sinks, **mask)
            again = attend_with_lse(q, k + 1, v, backend=backend, precision=precision, sinks=sinks, **mask)
            assert_same_bits(again, first)
            check_keys_seen(q, k, v, backend, precision, **mask)


@on_cuda
@two_precisions
def test_pieces_that_are_hidden_or_unused(backend, precision, device, force):
    q, k, v = random_qkv(device, 200, 1500, DIM, batch=3)
    key = torch.arange(1500, device=device)
    shown = torch.stack([key < 130, key > 1400, key < 0])[:, None, None]
    used = torch.tensor([1500, 0, 70], dtype=torch.int32, device=device)
    inputs, options = every_option(device, "dense", (2, 4, 2, 200, 1500))
    for way in WAYS:
        force(*way)
        check(q, k, v, backend, precision, attn_mask=shown)
        check(q, k, v, backend, precision, seqused_k=used, seqused_q=used.flip(0).clamp(max=200))
        check(*inputs, backend, precision, **options)


@on_cuda
@every_precision
def test_pieces_of_very_different_weight(backend, precision, device, force):
    force(3, 4, 1)
    q, k, v = random_qkv(device, 4, 1024, DIM)
    winners = [5, 300, 600, 1000]
    k[0, 0, winners] = 3 * q[0, 0]
    for scale in 0.5, 1e6:
        out = attend(q, k, v, scale=scale, backend=backend, precision=precision)
        assert relative_l1(out, reference(q, k, v, scale=scale)[0]) <= (0.04 if "fp8" in precision else 0.004)
    for which in 1, 2:
        for winner in winners:
            inputs = [x.clone() for x in (q, k, v)]
            inputs[which][0, 0, winner, 0] = torch.nan
            assert attend(*inputs, backend=backend, precision=precision)[..., 0].isnan().all()


@on_cuda
@pytest.mark.precisions("exact", "fp8")
def test_gradients_follow_a_forward_that_was_cut(backend, precision, device, force):
    force(2, 8, 3)
    check_gradients(dense(device, 200, 1500, sizes=(1, 2, 2)), backend, precision)


@on_cuda
def test_a_cut_call_replays_and_may_write_over_q(backend, device):
    q, k, v = random_qkv(device, 100, 20000, DIM, heads=2)
    assert division_of(f"1,2,100x20000,{DIM}").cuts.tiles
    want, out = check(q, k, v, backend, "exact")[0], q.clone()
    call = partial(attn.sage_out, out, k, v, out, precision="exact", backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    for _ in range(3):
        out.copy_(q)
        graph.replay()
        assert_same_bits(out, want)


@on_cuda
@two_precisions
def test_a_deterministic_head_has_the_same_bits_in_any_call(backend, precision, device):
    inputs = random_qkv(device, 300, 4000, DIM, heads=70)
    how = {"backend": backend, "precision": precision, "deterministic": True}
    together = attend(*inputs, **how)
    for heads in 1, 25, 50:
        assert_same_bits(attend(*(x[:, -heads:] for x in inputs), **how), together[:, -heads:])
