"""The other libraries' functions on a KV cache, and their rotary: values, conventions, compilation and refusals."""

import copy
import inspect

import pytest
import torch
from torch._dynamo.utils import counters

from torch_attn_ops.compat import flash_attn, flash_attn_3, flash_attn_fp8, sgl_kernel

from . import cache_oracle
from .cache_cases import FP8, assert_appended, assert_attended, assert_rounded, assert_unchanged, case, rotary_tables
from .cases import assert_same_bits
from .ops_helpers import bounds, randn

SHARED = {"page_size": 16, "batch_idx": True, "leftpad": [67, 0, 37], "rotary_dim": 32, "rotary_interleaved": False}
SHARED |= {"is_causal": True, "window_size": (40, -1), "softcap": 5.0, "scale": 0.2, "num_splits": 3}
VERSION_3 = SHARED | FP8 | {"queries": [3, 2, 0], "new": [2, 1, 0], "rotary_seqlens": [3, 90, 0], "qv": True}
# Each library with every option that it has. Some rows see no key.
EVERY_OPTION = {
    flash_attn: SHARED | {"queries": 3, "new": 2, "alibi": True},
    flash_attn_3: VERSION_3,
    sgl_kernel: VERSION_3 | {"sinks": True},
}
each_library = pytest.mark.parametrize("library", EVERY_OPTION, ids=lambda module: module.__name__.rpartition(".")[2])
VARLEN = flash_attn.flash_attn_varlen_func, flash_attn_fp8.flash_attn_varlen_fp8_func


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def nhd_case(device, *sizes, **how):
    return case(device, *sizes, tensor_layout="NHD", **how)


def translated(library, arguments):
    """`kvcache`'s arguments under the library's names."""
    names = {"scale": "softmax_scale", "is_causal": "causal"}
    names |= {"page_table": "block_table"} if library is flash_attn else {}
    return {names.get(name, name): x for name, x in arguments.items() if name != "tensor_layout"}


def with_negative_empty_rows(lse):
    """FlashAttention 2's lse in the oracle's convention."""
    assert lse.isposinf().any()
    assert not lse.isneginf().any()
    return lse.masked_fill(lse.isposinf(), -torch.inf)


def traced(function, **how):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **how)


@each_library
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_every_option_is_honoured_and_the_caches_change_in_place(device, library, compiled):
    arguments, function = nhd_case(device, **EVERY_OPTION[library]), library.flash_attn_with_kvcache
    given, before = translated(library, arguments) | {"return_softmax_lse": True}, copy.deepcopy(arguments)
    hints = {"max_seqlen_q": 3, "scheduler_metadata": torch.zeros(4), "pack_gqa": True, "sm_margin": 8, "ver": 4}
    hints["attention_chunk"] = 0
    parameters = inspect.signature(function).parameters
    given |= {name: value for name, value in hints.items() if name in parameters}
    assert set(given) == set(parameters)

    out, lse = (traced(function) if compiled else function)(**given)

    assert_appended(arguments, before)
    assert_attended(out, with_negative_empty_rows(lse) if library is flash_attn else lse, arguments)


@each_library
def test_by_default_the_rotary_is_interleaved_and_queries_turn_at_one_position(device, library):
    arguments = nhd_case(device, queries=3, new=3, rotary_dim=64)
    before, given = copy.deepcopy(arguments), translated(library, arguments)
    out = library.flash_attn_with_kvcache(**given)
    assert_appended(arguments, before)
    assert_attended(out, None, arguments)
    # There, any negative side is unbounded, and any num_splits below 1 chooses.
    assert_same_bits(library.flash_attn_with_kvcache(**given, window_size=torch.tensor([-1, -5]), num_splits=-1), out)


@pytest.mark.parametrize(
    ("library", "how"),
    [
        (flash_attn, {}),
        (flash_attn, {"page_size": 16}),
        (flash_attn_3, {"batch_idx": True}),  # so the caches have more rows than there are sequences
        (sgl_kernel, {"page_size": 16, "queries": [1, 4, 2]}),
    ],
)
@pytest.mark.parametrize("length", [None, 21])
def test_cache_seqlens_may_be_none_for_full_caches_or_one_integer(device, library, how, length):
    arguments = nhd_case(device, [length or 48] * 3, capacity=48, **how)
    given = translated(library, arguments) | {"cache_seqlens": length}
    assert_attended(library.flash_attn_with_kvcache(**given), None, arguments)
    if library is sgl_kernel:
        assert_attended(traced(library.flash_attn_with_kvcache)(**given), None, arguments)


def test_one_graph_decodes_at_every_integer_length(device):
    q, k, v = randn(*[(2, 6, 2, 64)] * 3, device=device, dtype=torch.bfloat16)
    caches, before = torch.full((2, 2, 9, 2, 64), torch.nan).to(q), counters["stats"]["unique_graphs"]
    step = traced(flash_attn.flash_attn_with_kvcache, dynamic=True)
    caches[:, :, :2] = torch.stack([k, v])[:, :, :2]
    for at in range(2, 6):
        its_q, its_k, its_v = (x[:, at : at + 1].clone() for x in (q, k, v))
        out = step(its_q, *caches, its_k, its_v, cache_seqlens=at)
        seen = {"k_cache": k, "v_cache": v, "cache_seqlens": torch.full((2,), at + 1), "tensor_layout": "NHD"}
        assert_attended(out, None, {"q": its_q} | seen)
    assert_same_bits(caches[:, :, :6], torch.stack([k, v]))
    assert counters["stats"]["unique_graphs"] == before + 1


def varlen_arguments(arguments):
    lengths = bounds(arguments["cache_seqlens"].tolist(), arguments["q"].device)
    return [*(arguments[name] for name in ("q", "k_cache", "v_cache", "cu_seqlens_q")), lengths, 9, 150]


@pytest.mark.parametrize("function", VARLEN)
def test_varlen_reads_keys_through_a_block_table(device, function):
    scores = {"is_causal": True, "window_size": (40, -1), "softcap": 5.0, "scale": 0.2}
    arguments = nhd_case(device, queries=[9, 2, 1], page_size=16, alibi=True, **scores)
    given = translated(flash_attn, {name: arguments[name] for name in (*scores, "page_table", "alibi_slopes")})
    before = copy.deepcopy(arguments)

    out, lse, probs = function(*varlen_arguments(arguments), **given, return_attn_probs=True)

    assert_attended(out, with_negative_empty_rows(lse), arguments)
    assert probs.shape == (0,)
    assert_same_bits(traced(function)(*varlen_arguments(arguments), **given), out)
    assert_unchanged(arguments, before)


def test_a_backward_through_a_block_table_raises(device):
    arguments = nhd_case(device, queries=[1, 4, 2], page_size=16)
    arguments["q"].requires_grad_()
    out = flash_attn.flash_attn_varlen_func(*varlen_arguments(arguments), block_table=arguments["page_table"])
    with pytest.raises(NotImplementedError, match="kvcache"):
        out.sum().backward()


def test_what_cannot_be_honoured_raises_and_leaves_the_caches_alone(device):
    arguments, paged = nhd_case(device, new=1), nhd_case(device, queries=[1, 4, 2], page_size=16)
    before, given = copy.deepcopy(arguments), translated(flash_attn_3, arguments)
    for message, library, changes in [
        ("^k is given, but cache_seqlens is None", flash_attn, {"cache_seqlens": None}),
        ("^cache_seqlens is a float", flash_attn, {"cache_seqlens": 2.5}),
        ("^k_cache", flash_attn, {"cache_seqlens": None, "k": None, "v": None, "k_cache": arguments["q"][0, 0, 0]}),
        ("^window_size", flash_attn, {"window_size": 3}),
        ("page_table", flash_attn, {"page_table": paged["page_table"]}),
        ("^attention_chunk", flash_attn_3, {"attention_chunk": 8}),
        ("^k_descale", sgl_kernel, {"k_descale": torch.ones(3, 2, device=device)}),
    ]:
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            library.flash_attn_with_kvcache(**given | changes)
    assert_unchanged(arguments, before)
    *inputs, lengths, _, _ = varlen_arguments(paged)
    for function in VARLEN:
        with pytest.raises(ValueError, match=r"^dropout_p is 0\.1"):
            function(*inputs, lengths, 4, 150, 0.1, block_table=paged["page_table"])
        with pytest.raises(ValueError, match=r"^cu_seqlens_k has shape \(3,\)"):
            function(*inputs, lengths[1:], 4, 150, block_table=paged["page_table"])


def rotary_case(device, packed, offsets):
    """x, `apply_rotary_emb`'s other arguments, and the oracle. A packed x ends in two tokens of no sequence."""
    (x,) = randn((12, 2, 64) if packed else (3, 5, 2, 64), device=device, dtype=torch.bfloat16)
    cos, sin = rotary_tables(device, 12, 32, torch.bfloat16)
    starts = torch.tensor(offsets, device=device, dtype=torch.int32).expand(3)
    shared = {
        "cos": cos,
        "sin": sin,
        "interleaved": packed,
        "cu_seqlens": bounds([5, 0, 5], device) if packed else None,
    }
    given = shared | {"seqlen_offsets": offsets if isinstance(offsets, int) else starts, "max_seqlen": 5}
    return x, given, lambda x: cache_oracle.rotary(x, **shared, offsets=starts, tensor_layout="NHD")


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("offsets", [0, 7, [2, 7, 0]], ids=str)
def test_rotary_and_its_gradient(device, packed, offsets):
    x, given, oracle = rotary_case(device, packed, offsets)
    (weights,), before, exact = randn(x.shape, device=device, dtype=x.dtype, seed=1), x.clone(), x.double()
    out, want = flash_attn.apply_rotary_emb(x.requires_grad_(), **given), oracle(exact.requires_grad_())
    assert_rounded(out, want)
    assert_rounded(*torch.autograd.grad(out, x, weights), *torch.autograd.grad(want, exact, weights.double()))
    assert_same_bits(x, before)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_rotary_in_place_returns_x_and_keeps_tokens_of_no_sequence(device, packed, compiled):
    x, given, oracle = rotary_case(device, packed, 7)
    want = oracle(x)
    want[10:] = x[10:]
    function = traced(flash_attn.apply_rotary_emb) if compiled else flash_attn.apply_rotary_emb
    assert function(x, **given, inplace=True) is x
    assert_rounded(x, want)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("source", ["a leaf", "one of several views"])
def test_rotary_in_place_has_a_gradient_where_autograd_would_refuse_the_write(device, source, compiled):
    x, given, _ = rotary_case(device, False, [2, 7, 0])

    def layer(x, inplace):
        q, v = (x, 1) if source == "a leaf" else torch.stack([x, 2 * x]).unbind()
        out = flash_attn.apply_rotary_emb(q, **given, inplace=inplace)
        return out + v, (q if inplace else out).detach().clone()

    results = []
    for function, inplace in (traced(layer) if compiled else layer, True), (layer, False):
        leaf = x.clone().requires_grad_()
        out, written = function(leaf, inplace)
        results.append([out, written, *torch.autograd.grad(out, leaf, x)])
    assert_same_bits(*results)


def test_one_graph_turns_at_every_integer_offset(device):
    x, given, _ = rotary_case(device, False, 0)
    function, before = traced(flash_attn.apply_rotary_emb, dynamic=True), counters["stats"]["unique_graphs"]
    for offset in 2, 4, 7:
        given["seqlen_offsets"] = offset
        assert_same_bits(function(x, **given), flash_attn.apply_rotary_emb(x, **given))
    assert counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.parametrize("offset", [-1, 8])
def test_rotary_refuses_an_integer_offset_outside_the_tables(device, offset):
    x, given, _ = rotary_case(device, False, offset)
    with pytest.raises(ValueError, match=f"^seqlen_offsets is {offset};.* 12 positions"):
        flash_attn.apply_rotary_emb(x, **given)
