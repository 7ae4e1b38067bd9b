"""The ops on DTensors, on 2 and 4 gloo processes. Functions named `_on_*` run on the ranks."""

# ruff: noqa: F811  (the fixtures are imported)

import copy
from unittest import mock

import pytest
import torch

import torch_attn_ops
from torch_attn_ops.backends import torch as plain

from . import cache_cases, cache_oracle, gradient_oracle, oracle
from .cases import assert_right, attend, random_qkv, uniform
from .ops_helpers import run_python
from .parallel_cases import assert_all_differ, normal, small, small_packed
from .ranks import four, needs_gloo, ranks, two  # noqa: F401

pytestmark = needs_gloo
pytest.importorskip("torch.distributed.tensor")

import torch.distributed as dist  # noqa: E402
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard  # noqa: E402

from .sharding_cases import check, collectives, distributed, mesh_of, placed, placements  # noqa: E402

EVERY = ("q", "k", "v", "attn_mask", "sinks")


def problem_of(sizes=(4, 8, 4), **options):
    problem = small(9, 11, sizes, **options)
    return problem._replace(grad_lse=normal(*sizes[:2], 9))


def every_option(sizes=(4, 8, 4), mask_shape=None, **options):
    batch, heads, _ = sizes
    options |= {"attn_mask": normal(*mask_shape or (batch, heads, 9, 11)), "sinks": normal(heads), "softcap": 3.0}
    options |= {"alibi_slopes": normal(batch, heads).abs(), "window_size": (6, 1)}
    options |= {"seqused_q": 9 - torch.arange(batch), "seqused_k": 11 - 2 * torch.arange(batch)}
    return problem_of(sizes, wanted=EVERY, **options)


def options_like(division, mask="bh.."):
    dimensions = {"attn_mask": mask, "alibi_slopes": "bh", "sinks": "h", "seqused_q": "b", "seqused_k": "b"}
    return {name: (division, each) for name, each in dimensions.items()}


def _on_placed(division, layout):
    found, traffic = check(every_option(tensor_layout=layout), division, options_like(division))
    assert traffic == 0
    assert found["attn_mask"] == placements(division, "bh")
    assert found["sinks"] == tuple({"b": Partial(), "h": Shard(0), "r": Replicate()}[x] for x in division)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("division", ["b", "h", "r", "bh", "hb", "hh", "bb", "rh"])
def test_placed_inputs_need_no_communication(four, division, layout):
    four(_on_placed, division, layout)


def _on_broadcast():
    for shape, dimensions in ((4, 1, 1, 11), "b..."), ((8, 9, 11), "h.."), ((11,), "."):
        found, traffic = check(every_option(mask_shape=shape), "bh", options_like("rr"))
        assert traffic == 0
        assert found["attn_mask"] == tuple(Shard(0) if x in dimensions else Partial() for x in "bh")
        check(every_option(mask_shape=shape), "bh")  # plain options get plain, whole gradients


def test_replicated_and_plain_options(four):
    four(_on_broadcast)


def _on_expanded_mask():
    keys = uniform("cpu", 4, 1, 1, 11) > 0.3
    with mock.patch.object(plain, "forward", wraps=plain.forward) as forward:
        torch_attn_ops.flash(**distributed(problem_of(attn_mask=keys.expand(4, 8, 9, 11)), "bh"))
    mask = forward.call_args.args[2].attn_mask
    assert (mask.shape, mask.stride()[1:3]) == ((2, 4, 9, 11), (0, 0))


def test_an_expanded_key_mask_stays_one(four):
    four(_on_expanded_mask)


def _on_packed():
    problem = small_packed([5, 0, 7], [3, 4, 9], (8, 4), is_causal=True, sinks=normal(8), alibi_slopes=normal(3, 8))
    problem = problem._replace(grad_lse=normal(8, 14))
    assert check(problem, "h", {"sinks": ("h", "h")})[1] == 0
    check(problem, "t", result="h")


def test_packed(ranks):
    ranks(_on_packed)


def _on_sizes(sizes, division, result):
    kv = {name: (division, "b.tc") for name in "kv" if sizes[2] == 1 < sizes[1]}
    found, traffic = check(every_option(sizes), division, options_like(division) | kv, result)
    assert (traffic == 0) == (result == division)
    assert not kv or Partial() in found["k"]


@pytest.mark.parametrize(
    ("sizes", "division", "result"),
    [
        ((3, 2, 2), "b", "b"),
        ((1, 2, 2), "b", "b"),
        ((2, 5, 5), "h", "h"),
        ((3, 3, 3), "bh", "bh"),
        ((2, 5, 5), "hh", "hh"),
        ((2, 1, 1), "h", "h"),
        ((2, 5, 1), "h", "h"),
        ((2, 8, 2), "h", "b"),
        ((1, 12, 6), "h", "r"),
        ((2, 4, 2), "hh", "hb"),
    ],
)
def test_uneven_sizes_and_groups_that_would_be_cut(four, sizes, division, result):
    four(_on_sizes, sizes, division, result)


def _on_misplaced():
    for division in "tcp":
        check(every_option(), division, result="h")
    check(
        every_option(), "b", {"k": ("h", "bhtc"), "v": ("p", "bhtc"), "attn_mask": ("t", "bh.t"), "sinks": ("h", "h")}
    )
    check(every_option(), "r", dict.fromkeys("kv", ("b", "bhtc")), result="b")

    problem = problem_of()
    given = distributed(problem, "h")
    torch_attn_ops.flash(**given).sum().backward()  # what comes back is replicated
    ones = problem._replace(grad_out=torch.ones_like(problem.grad_out), grad_lse=None)
    torch.testing.assert_close({x: given[x].grad.full_tensor() for x in "qkv"}, gradient_oracle.gradients(ones, None))


def test_other_placements_are_redistributed(ranks):
    ranks(_on_misplaced)


def _on_precisions():
    inputs = random_qkv("cpu", 40, 70, batch=2, heads=4, kv_heads=2)
    for precision in "int8", "int8_fp8", "fp8":
        got = attend(*[placed(x, "bh", "bhtc") for x in inputs], precision=precision).full_tensor()
        assert_right(got, None, *inputs, precision)
        assert not got.equal(torch_attn_ops.flash(*inputs))
    codes = [x.to(torch.float8_e4m3fn) for x in inputs]
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), uniform("cpu", 3, 2, 2) + 0.5, strict=True))
    out = torch_attn_ops.fp8(*[placed(x, "bh", "bhtc").requires_grad_() for x in codes], **descales)
    assert_right(out.detach().full_tensor(), None, *codes, "fp8", **descales)
    with pytest.raises(NotImplementedError, match="no gradient for float8_e4m3fn"):
        out.sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        out = torch_attn_ops.flash(*[placed(x.float(), "bh", "bhtc") for x in inputs])
    assert_right(out.full_tensor(), None, *inputs, "exact")


def test_precisions_descales_and_autocast(four):
    four(_on_precisions)


def _on_dropout(division, offset, compiled=False):
    flash = (
        torch.compile(torch_attn_ops.flash, backend="aot_eager", fullgraph=True) if compiled else torch_attn_ops.flash
    )

    def attention(problem):
        torch.manual_seed(offset * dist.get_rank())
        given = distributed(problem, division)
        return flash(**given), given

    problem = small(24, 24, (4, 4, 4), dropout_p=0.25)
    values = torch.eye(24, dtype=torch.float64).repeat(4, 4, 1, 1)
    kept = attention(problem._replace(inputs=[*problem.inputs[:2], values]))[0].full_tensor() != 0
    assert_all_differ(kept, 0.25)
    out, given = attention(problem)
    out.backward(placed(problem.grad_out, division, "bhtc"))
    want = gradient_oracle.gradients(problem, kept) | {"out": oracle.attention(**problem.tensors, kept=kept)[0]}
    torch.testing.assert_close({x: given[x].grad.full_tensor() for x in "qkv"} | {"out": out.full_tensor()}, want)
    return kept.tolist()


@pytest.mark.parametrize(("division", "offset"), [("bh", 0), ("h", 0), ("rh", 1), ("r", 1)])
def test_dropout_differs_between_shards_and_agrees_between_replicas(four, division, offset):
    first, *others = four(_on_dropout, division, offset)
    assert all(kept == first for kept in others)


def _on_compiled():
    compiled = torch.compile(torch_attn_ops.flash_with_lse, backend="aot_eager", fullgraph=True)
    assert check(every_option(), "h", options_like("h"), attention=compiled)[1] == 0
    check(every_option(), "t", result="h", attention=compiled)
    _on_dropout("b", 0, compiled=True)


def test_compiled(two):
    two(_on_compiled)


def _on_the_cache_tag():
    inputs = distributed(problem_of(), "h")
    torch_attn_ops.flash(**inputs)
    with torch.compiler.config.patch(cache_key_tag="mine"):  # as in a thread that has a tag of its own
        torch_attn_ops.flash(**inputs)
        return torch.compiler.config.cache_key_tag


def test_ranks_do_not_share_compiled_graphs(four):
    """A graph holds the offsets of its rank's part of a replicated option."""
    assert len(set(four(_on_the_cache_tag))) == 4


def _on_inner_ops():
    problem = problem_of(is_causal=True)
    q, k, v = (placed(x, "h", "bhtc") for x in problem.inputs)
    with torch.inference_mode():
        out, lse = torch.ops.attn._forward(q, k, v, True, "exact", True)
        incoming = placed(problem.grad_out, "h", "bhtc"), placed(problem.grad_lse, "h", "bht")
        found = torch.ops.attn._backward(q, k, v, out, lse, *incoming, [True] * 3 + [False] * 2, "exact", True)
    got = {name: x.full_tensor() for name, x in zip("qkv", found, strict=False)}
    torch.testing.assert_close(got, gradient_oracle.gradients(problem, None))


def test_a_decomposed_program(two):
    two(_on_inner_ops)


def _on_out(mode):
    inputs = random_qkv("cpu", 9, 11, 8, batch=2, heads=4, kv_heads=2, dtype=torch.float64)
    want = oracle.attention(*inputs, sinks=normal(4))[0]
    with mode():
        for division in "hbtr":
            q, k, v = (placed(x, "h", "bhtc") for x in inputs)
            out = q if division == "h" else placed(torch.zeros_like(want), division, "bhtc")
            assert torch_attn_ops.sage_out(q, k, v, out, sinks=normal(4)) is out
            assert out.placements == placements(division, "bhtc")
            torch.testing.assert_close(out.full_tensor(), want)


each_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


@each_mode
def test_sage_out(two, mode):
    two(_on_out, mode)


def _on_cache(mode, division, cache_division, is_silent, features, compiled=False):
    arguments = cache_cases.case("cpu", [20, 0, 7, 3], new=features.get("queries", 1), **features)
    before, dimensions = copy.deepcopy(arguments), {"HND": "bhtc", "NHD": "bthc"}[features.get("tensor_layout", "HND")]
    kvcache = torch_attn_ops.kvcache_with_lse
    kvcache = torch.compile(kvcache, backend="aot_eager", fullgraph=True) if compiled else kvcache
    with mode():
        given = arguments | {
            name: placed(x, division if name == "q" else cache_division, dimensions if x.ndim == 4 else "thc")
            for name, x in arguments.items()
            if name in ("q", "k", "v", "k_cache", "v_cache")
        }
        traffic = collectives(division)
        out, lse = kvcache(**given)
        assert (collectives(division) == traffic) == is_silent
        for name in "k_cache", "v_cache":
            arguments[name].copy_(given[name].full_tensor())
        out, lse = out.full_tensor(), lse.full_tensor()
    cache_cases.assert_appended(arguments, before)
    cache_cases.assert_attended(out, lse, arguments)


CACHE_OPTIONS = {"rotary_dim": 32, "alibi": True, "sinks": True, "leftpad": [3, 0, 0, 1]}


@each_mode
@pytest.mark.parametrize(
    ("division", "cache_division", "is_silent", "features"),
    [
        ("h", "h", True, CACHE_OPTIONS | {"page_size": 4, "tensor_layout": "NHD"}),
        ("h", "h", True, {"queries": [2, 1, 0, 3], "batch_idx": True}),
        ("b", "b", True, CACHE_OPTIONS),
        ("h", "r", True, {"kv_heads": 1, "page_size": 4}),
        ("h", "r", False, {}),
        ("b", "b", False, {"page_size": 4}),
    ],
)
def test_kvcache(two, mode, division, cache_division, is_silent, features):
    two(_on_cache, mode, division, cache_division, is_silent, features)


def test_kvcache_compiled(two):
    two(_on_cache, torch.no_grad, "h", "h", True, {"page_size": 4}, compiled=True)


def _on_rotary_and_merge(division):
    problem, tables = problem_of(), cache_cases.rotary_tables("cpu", 20, 4, torch.float64)
    x, offsets = problem.inputs[0].clone().requires_grad_(), torch.tensor([3, 0, 9, 1])
    part = placed(x.detach(), division, "bhtc").requires_grad_()
    turned, want = (
        torch_attn_ops.rotary(part, *tables, offsets=offsets),
        cache_oracle.rotary(x, *tables, offsets=offsets),
    )
    for each in turned, want:
        each.pow(3).sum().backward()
    torch.testing.assert_close((turned.full_tensor(), part.grad.full_tensor()), (want, x.grad))

    def in_halves(q, k, v):
        halves = [torch_attn_ops.flash_with_lse(q, k[:, :, at], v[:, :, at]) for at in (slice(5), slice(5, None))]
        return torch_attn_ops.merge(*zip(*halves, strict=True))

    if division != "t":
        assert check(problem, division, attention=in_halves)[1] == 0


@pytest.mark.parametrize("division", "bht")
def test_rotary_and_merge(two, division):
    two(_on_rotary_and_merge, division)


def _on_bad_calls():
    problem = problem_of()
    q, k, v = (placed(x, "h", "bhtc") for x in problem.inputs)
    with pytest.raises(TypeError, match="k is a plain tensor; it must be a DTensor, as q is"):
        torch_attn_ops.flash(q, k.to_local(), v)
    with pytest.raises(ValueError, match=r"sinks has shape \(4,\); it must be \(heads,\) = \(8,\)"):
        torch_attn_ops.flash(q, k, v, sinks=normal(4))
    with pytest.raises(ValueError, match=r"v is on .*; it must be on the mesh of q"):
        torch_attn_ops.flash(q, k, DTensor.from_local(problem.inputs[2], mesh_of(2, "cpu")))
    with pytest.raises(NotImplementedError, match="the staged ops do not take DTensors"):
        torch_attn_ops.quantize_k(k.float())


def test_bad_calls(two):
    two(_on_bad_calls)


def test_the_import_is_light_and_the_rules_come_later(tmp_path):
    """The ranks of the other tests import DTensor first."""
    program = """
import sys, torch, torch_attn_ops, torch_attn_ops.integrations.context_parallel
assert "torch.distributed.tensor" not in sys.modules
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from tests.ranks import join
join(0, 1, "gloo", sys.argv[1])
q = DTensor.from_local(torch.ones(1, 2, 3, 8), DeviceMesh("cpu", [0]), [Shard(1)])
with torch.inference_mode():
    out, _ = torch.ops.attn._forward(q, q, q, False)
print(out.placements, out.to_local().mean().item())
dist.destroy_process_group()
"""
    assert run_python(program, tmp_path / "store") == "(Shard(dim=1),) 1.0\n"
