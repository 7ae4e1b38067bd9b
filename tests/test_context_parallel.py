"""`ring` and `ulysses` against the float64 oracle, on 2 and 4 gloo processes. `_on_*` run on the ranks."""

# ruff: noqa: F811  (the fixtures are imported)

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from torch_attn_ops.backends import torch as plain
from torch_attn_ops.integrations import context_parallel

from .cases import uniform
from .gradient_cases import dense
from .parallel_cases import (
    assert_all_differ,
    assert_solved,
    check,
    even_runs,
    lopsided_runs,
    normal,
    own_part,
    small,
    small_packed,
    solve,
)
from .ranks import four, needs_gloo, ranks, two  # noqa: F401

pytestmark = needs_gloo
each_method = pytest.mark.parametrize("method", ["ring", "ulysses"])

CAUSAL, TOP_LEFT = {"is_causal": True}, {"is_causal": True, "align": "top_left"}
WITH_MASK = {"wanted": ("q", "k", "v", "attn_mask")}
LENS, USED = [5, 0, 11, 1, 6], torch.tensor([19, 6])


def used(q=None, k=None):
    return {f"seqused_{side}": torch.tensor(x) for side, x in (("q", q), ("k", k)) if x is not None}


def key_mask():
    """The first sequence has a hole as long as two runs, and the second has no key at all."""
    mask = uniform("cpu", 2, 1, 1, 19) > 0.3
    mask[0, ..., 4:15] = mask[1] = False
    return mask


def lowest_mask():
    """Rows with nothing but finfo.min, and rows that have it in most blocks."""
    mask = torch.zeros(19, 19, dtype=torch.float64)
    mask[3:9] = mask[12:, :16] = torch.finfo(mask.dtype).min
    return mask


def nan_beyond_the_lengths():
    problem = small(17, 23, **CAUSAL, **used([17, 6], [9, 20]), sinks=normal(4))
    q, k, v = problem.inputs
    q[1, :, 6:] = k[0, :, 9:] = v[0, :, 9:] = problem.grad_out[1, :, 6:] = torch.nan
    return problem


CASES = {
    "plain": small,
    "causal": lambda: small(**CAUSAL),
    "causal_nhd": lambda: small(**CAUSAL, tensor_layout="NHD"),
    "cross_nhd": lambda: small(9, 22, tensor_layout="NHD", scale=-0.3),
    "more_keys": lambda: small(9, 22, **CAUSAL),
    "more_queries": lambda: small(22, 9, **CAUSAL),
    "more_keys_top_left": lambda: small(9, 22, **TOP_LEFT),
    "more_queries_top_left": lambda: small(22, 9, **TOP_LEFT),
    "fewer_tokens_than_ranks": lambda: small(1, 3, **CAUSAL),
    "no_keys": lambda: small(5, 0, **CAUSAL, sinks=normal(4)),
    "no_queries": lambda: small(0, 5),
    "no_batch": lambda: small(sizes=(0, 4, 2), **CAUSAL),
    "one_head": lambda: small(sizes=(1, 1, 1), **CAUSAL, attn_mask=normal(1, 19, 19), sinks=normal(1)),
    "one_kv_head": lambda: small(sizes=(1, 7, 1), **CAUSAL),
    "groups_cut_twice": lambda: small(sizes=(2, 15, 5), attn_mask=normal(15, 1, 19), **WITH_MASK),
    "softcap_and_sinks": lambda: small(**CAUSAL, softcap=2.0, sinks=normal(4) * 3),
    "a_sink_of_minus_infinity": lambda: small(22, 9, **CAUSAL, sinks=torch.tensor([0, -torch.inf, 9, -9]).double()),
    "key_mask": lambda: small(**CAUSAL, attn_mask=key_mask()),
    "key_bias": lambda: small(attn_mask=normal(19), **WITH_MASK),
    "dense_bias": lambda: small(**CAUSAL, attn_mask=normal(2, 4, 19, 19), **WITH_MASK),
    "lowest_mask": lambda: small(**CAUSAL, attn_mask=lowest_mask(), **WITH_MASK),
    "far_scores": lambda: small(attn_mask=normal(19, 19) - 1e15),
    "lengths": lambda: small(**used([19, 3], [7, 0])),
    "one_tensor_of_lengths": lambda: small(**CAUSAL, seqused_q=USED, seqused_k=USED),
    "lengths_top_left": lambda: small(**TOP_LEFT, **used([19, 8], [5, 17])),
    "key_lengths_causal": lambda: small(**CAUSAL, **used(k=[12, 19]), attn_mask=normal(2, 1, 1, 19), **WITH_MASK),
    "query_lengths_causal": lambda: small(**CAUSAL, **used(q=[12, 1])),
    "nan_beyond_the_lengths": nan_beyond_the_lengths,
    "packed": lambda: small_packed(LENS, [3, 4, 0, 9, 2], sinks=normal(4)),
    "packed_causal": lambda: small_packed(LENS, LENS, **CAUSAL),
    "packed_cross": lambda: small_packed(LENS, [9, 4, 5, 7, 0], **CAUSAL, **used(k=[9, 1, 4, 7, 0])),
    "packed_top_left": lambda: small_packed(LENS, [9, 4, 5, 7, 0], **TOP_LEFT, **used(q=[4, 0, 11, 1, 2])),
    "only_q": lambda: small(**CAUSAL, wanted=("q",)),
    "only_v": lambda: small(**CAUSAL, wanted=("v",)),
    "only_sinks": lambda: small(**CAUSAL, sinks=normal(4), wanted=("sinks",)),
}
ULYSSES_CASES = {
    "window_and_slopes": lambda: small(13, 19, (2, 6, 2), window_size=(5, 2), alibi_slopes=normal(6).abs()),
    "slopes_by_sequence": lambda: small(**CAUSAL, alibi_slopes=normal(2, 4).abs(), **used([19, 8], [5, 17])),
    "packed_window": lambda: small_packed(LENS, LENS, (6, 3), window_size=(2, 0), alibi_slopes=normal(5, 6).abs()),
}


def _on_case(method, name):
    check(method, (CASES | ULYSSES_CASES)[name](), even_runs if dist.get_world_size() == 2 else lopsided_runs)


@each_method
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(ranks, method, name):
    ranks(_on_case, method, name)


@pytest.mark.parametrize("name", ULYSSES_CASES)
def test_options_that_only_ulysses_takes(ranks, name):
    ranks(_on_case, "ulysses", name)


def _on_precision(method, precision):
    options = CAUSAL | {"sinks": uniform("cpu", 4), "through_lse": False}
    problem = dense("cpu", 70, 90, 64, sizes=(1, 4, 2), **options)
    problem.inputs[1][:, :, :40] += 1  # so that the blocks' means differ
    with mock.patch.object(plain, "forward", wraps=plain.forward) as forward:
        check(method, problem, precision=precision)
    assert forward.call_args_list[0].args[0].precision == precision


@each_method
@pytest.mark.parametrize("precision", ["exact", "int8", "int8_fp8", "fp8"])
def test_precisions(four, method, precision):
    four(_on_precision, method, precision)


def _on_e4m3(method):
    problem = dense("cpu", 40, 40, 64, sizes=(2, 6, 3), **CAUSAL)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), uniform("cpu", 3, 2, 3) + 0.5, strict=True))
    inputs = [x.to(torch.float8_e4m3fn) for x in problem.inputs]
    problem = problem._replace(inputs=inputs, options=problem.options | descales, wanted=())
    check(method, problem, precision="fp8")
    with pytest.raises(NotImplementedError, match="no gradient for float8_e4m3fn"):
        check(method, problem._replace(wanted=("q",)), precision="fp8")


@each_method
def test_e4m3_inputs_with_descales(four, method):
    four(_on_e4m3, method)


def _on_dropout():
    def attention(*args, **options):
        torch.manual_seed(0)  # the same on every rank, as most programs have it
        return context_parallel.ulysses(*args, **options)

    problem = small(24, 24, (2, 9, 3), dropout_p=0.25)
    q, k, _ = problem.inputs
    values = torch.eye(24, dtype=torch.float64).repeat(2, 3, 1, 1)
    probe = problem._replace(inputs=[q, k, values], grad_out=values.repeat(1, 3, 1, 1), wanted=())
    kept = solve(attention, probe)[0] != 0
    assert_all_differ(kept, 0.25)
    assert_solved(*solve(attention, problem), problem, kept=kept)
    return torch.rand(()).item()


def test_ulysses_drops_other_entries_in_each_head(ranks):
    assert len(set(ranks(_on_dropout))) == 1  # and the generators stay in step


def _on_subgroups(method):
    for members in [[0, 2], [1, 3]], [[3, 0, 1], [2]]:
        group, _ = dist.new_subgroups_by_enumeration(members)
        problem = small(**CAUSAL, sinks=normal(4), seed=dist.get_global_rank(group, 0))
        check(method, problem, lopsided_runs, group)
        check(method, problem, lopsided_runs, group, runs_q=lopsided_runs(19, group.size()))
    outside = dist.new_group([0])
    if dist.get_rank():
        with pytest.raises(ValueError, match="group does not hold this rank"):
            getattr(context_parallel, method)(*problem.inputs, group=outside)


@each_method
def test_subgroups_of_one_two_and_three(four, method):
    four(_on_subgroups, method)


def _on_autocast(method):
    problem = dense("cpu", 24, 24, 64, sizes=(1, 2, 2), dtype=torch.float32, through_lse=False, **CAUSAL)
    problem.inputs[2] = problem.inputs[2].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out, gradients = solve(getattr(context_parallel, method), problem)
    assert [x.dtype for x in gradients.values()] == [x.dtype for x in problem.inputs]
    cast = problem._replace(inputs=[x.bfloat16() for x in problem.inputs], grad_out=problem.grad_out.bfloat16())
    assert_solved(out, {name: x.bfloat16() for name, x in gradients.items()}, cast)


@each_method
def test_autocast(two, method):
    two(_on_autocast, method)


def _on_views(method):
    problem = small(**CAUSAL)
    q, k, v = problem.inputs
    inputs = [q.mT.contiguous().mT, k[:1].expand_as(k), v[..., :1].expand_as(v)]
    check(method, problem._replace(inputs=inputs, grad_out=torch.ones(()).double().expand_as(problem.grad_out)))
    with torch.inference_mode():
        check(method, problem._replace(wanted=()))


@each_method
def test_views_and_inference_mode(two, method):
    two(_on_views, method)


def _on_bad_calls(method):
    attention, rank = getattr(context_parallel, method), dist.get_rank()
    q, k, v = own_part(small()).inputs
    calls = [
        (r"calls on ranks \[1\] differ", (q[: 1 + rank], k[: 1 + rank], v[: 1 + rank]), {}),
        (r"calls on ranks \[1\] differ", (q, k, v), {"is_causal": rank == 1}),
        (r"calls on ranks \[1\] differ", (q.clone().requires_grad_(rank == 1), k, v), {}),
        (r"calls on ranks \[1\] differ", (q[0, 0] if rank else q, k, v), {}),
        ("masks and lengths are those of the whole", (q, k, v), {"attn_mask": k.new_zeros(k.shape[2])}),
        (r"attn_mask has shape \(9,\).*19, 19", (q, k, v), {"attn_mask": k.new_zeros(9)}),
        (r"v has runs of \[9, 9\]", (q, k, v[:, :, :9]), {}),
        (r"sinks has shape \(8,\)", (q, k, v), {"sinks": normal(8)}),
        (r"sinks has shape \(8,\)", (q, k, v), {"sinks": normal(8), "runs_q": [9, 10]}),
        (r"seqused_k\[0\] is 20", (q, k, v), used(k=[20, 1])),
        (r"runs_q is \[10, 9\], but rank", (q, k, v), {"runs_q": [10, 9]}),
        ("a length for each of the 2 ranks", (q, k, v), {"runs_q": [19]}),
        ("given together with runs_k", (q, k, v), {"runs_k": [9, 10]}),
        ("backend='cuda' cannot serve", (q, k, v), {"backend": "cuda"}),
        ("window_size is", (q, k, v), {"window_size": 3}),
        ("op is 'sdpa'", (q, k, v), {"op": "sdpa"}),
        ("precision is 'fp8'", (q, k, v), {"precision": "fp8"}),
    ]
    if method == "ring":
        refused = {"window_size": (3, 0), "alibi_slopes": normal(4), "dropout_p": 0.1}
        calls += [(f"{name} is given, but ring", (q, k, v), {name: x}) for name, x in refused.items()]
    for message, inputs, options in calls:
        with pytest.raises(ValueError, match=message):
            attention(*inputs, **options)
    with pytest.raises(TypeError, match="sage has no option 'causal'"):
        attention(q, k, v, causal=True)

    out = attention(q.requires_grad_(), k, v)
    (grad,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no double backward"):
        grad.sum().backward()
    check(method, small(window_size=(-1, -1), dropout_p=0.0, alibi_slopes=None))


@each_method
def test_a_bad_call_raises_on_every_rank_and_spoils_no_later_one(two, method):
    two(_on_bad_calls, method)
