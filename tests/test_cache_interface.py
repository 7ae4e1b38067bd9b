"""The released interface of the ops on a KV cache: schemas, errors, autograd, autocast and explain()."""

import copy
import inspect
import re

import pytest
import torch
from expecttest import assert_expected_inline

import torch_attn_ops
from torch_attn_ops import explain, kvcache, kvcache_with_lse

from .ops_helpers import randn

E4M3 = torch.float8_e4m3fn


def arguments(device, dtype=torch.bfloat16):
    """Two sequences, each with one query and one new key."""
    shapes = (2, 4, 1, 64), (2, 2, 8, 64), (2, 2, 8, 64), (2, 2, 1, 64), (2, 2, 1, 64)
    made = dict(zip(("q", "k_cache", "v_cache", "k", "v"), randn(*shapes, device=device, dtype=dtype), strict=True))
    return made | {"cache_seqlens": torch.tensor([3, 7], device=device, dtype=torch.int32)}


def test_schemas_are_those_that_stored_programs_hold():
    names = "kvcache", "kvcache_with_lse", "_cache_append", "_cache_attend"
    public, with_lse, append, attend = (str(getattr(torch.ops.attn, name).default._schema) for name in names)
    assert public == (
        "attn::kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cache_seqlens, *, Tensor? k=None, "
        "Tensor? v=None, Tensor? page_table=None, Tensor? cache_batch_idx=None, Tensor? cache_leftpad=None, "
        "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k_new=None, Tensor? rotary_cos=None, Tensor? rotary_sin=None, "
        "Tensor? rotary_seqlens=None, bool rotary_interleaved=True, Tensor? qv=None, Tensor? q_descale=None, "
        "Tensor? k_descale=None, Tensor? v_descale=None, bool is_causal=False, float? scale=None, "
        'str tensor_layout="HND", SymInt[]? window_size=None, float softcap=0., Tensor? alibi_slopes=None, '
        'Tensor? sinks=None, int num_splits=0, str backend="auto") -> Tensor'
    )
    assert with_lse == public.replace("kvcache", "kvcache_with_lse").replace("-> Tensor", "-> (Tensor out, Tensor lse)")
    shared = (
        'bool is_causal=False, float? scale=None, str tensor_layout="HND", str backend="auto", int num_splits=0, '
        "Tensor? k=None, Tensor? v=None, Tensor? page_table=None, Tensor? rotary_cos=None, Tensor? rotary_sin=None, "
        "bool rotary_interleaved=True, Tensor? rotary_seqlens=None, Tensor? cache_batch_idx=None, "
        "Tensor? cache_leftpad=None, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k_new=None, "
        "SymInt[]? window_size=None, float softcap=0., Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? qv=None, "
        "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None"
    )
    assert append == (
        "attn::_cache_append(Tensor(a!) buffer, SymInt[]? view, str role, SymInt[] other_size, Tensor q, "
        f"Tensor cache_seqlens, {shared}) -> ()"
    )
    assert attend == (
        f"attn::_cache_attend(Tensor q, Tensor k_cache, Tensor v_cache, Tensor cache_seqlens, bool with_lse, {shared})"
        " -> (Tensor out, Tensor lse)"
    )


@pytest.mark.parametrize("name", ["kvcache", "kvcache_with_lse", "rotary"])
def test_function_shows_and_documents_its_schema(name):
    function, schema = getattr(torch_attn_ops, name), getattr(torch.ops.attn, name).default._schema
    assert list(inspect.signature(function).parameters) == [a.name for a in schema.arguments]
    manual = getattr(torch_attn_ops, name.removesuffix("_with_lse")).__doc__
    assert all(re.search(rf"\b{a.name}\b", manual) for a in schema.arguments)


def ints(*values):
    return torch.tensor(values)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


ROTARY = {"rotary_cos": torch.ones(8, 4), "rotary_sin": torch.ones(8, 4)}
FP8 = {"k_cache": halves(2, 2, 8, 64).to(E4M3), "v_cache": halves(2, 2, 8, 64).to(E4M3)}
BAD = [
    {"v": None},
    {"k": None, "v": None, "cu_seqlens_k_new": ints(0, 1, 2)},
    {"q": torch.zeros(2, 4, 1, 64)},
    {"v_cache": torch.zeros(2, 2, 8, 64)},
    FP8 | {"k": torch.zeros(2, 2, 1, 64), "v": torch.zeros(2, 2, 1, 64)},
    {"k_descale": torch.ones(2, 2)},
    FP8 | {"k_descale": torch.ones(2)},
    {"cache_seqlens": torch.zeros(2)},
    {"cache_seqlens": ints(1)},
    {"cache_seqlens": ints(1, 1).to("meta")},
    {"cu_seqlens_q": ints(0, 1, 2)},
    {"q": halves(2, 3, 1, 64)},
    {"q": halves(2, 4, 1, 32)},
    {"v_cache": halves(2, 2, 9, 64)},
    {"k_cache": halves(1, 2, 8, 64), "v_cache": halves(1, 2, 8, 64)},
    {"k": halves(1, 2, 1, 64)},
    {"v": halves(2, 2, 2, 64)},
    {"v": halves(2, 2, 1, 32)},
    {"qv": halves(2, 4, 1, 32)},
    {"page_table": ints(0, 1)},
    {"rotary_cos": torch.ones(8, 4)},
    {"rotary_cos": torch.ones(8, 33), "rotary_sin": torch.ones(8, 33)},
    {"num_splits": -1},
    {"window_size": (-2, 0)},
    {"k_cache": halves(1, 2, 8, 64).expand(2, -1, -1, -1)},
    dict.fromkeys(("k_cache", "v_cache"), halves(2, 2, 8, 64)),
    {"cache_seqlens": ints(3, 8)},
    {"cache_seqlens": ints(2**32, 0)},
    {"cache_leftpad": ints(0, -1)},
    {"cache_batch_idx": ints(0, 2)},
    {"page_table": ints([0, -1], [1, -1], [2, 0]), "cache_batch_idx": ints(0, 2)},
    ROTARY | {"rotary_seqlens": ints(0, 8)},
    {"q": halves(2, 4, 64), "cu_seqlens_q": ints(0, 2, 1)},
]


def with_gradient_wanted(q, **others):
    """Takes the steps of a traced call."""
    return kvcache(q.clone().requires_grad_(), **others)


def test_errors_name_their_cause_and_nothing_is_written():
    lines = []
    for change in BAD:
        given, messages = arguments("cpu") | change, set()
        before = copy.deepcopy(given)
        for run in kvcache, with_gradient_wanted, lambda **given: explain(kvcache, **given):
            with pytest.raises((ValueError, TypeError)) as raised:
                run(**given)
            messages.add(f"{raised.typename[0]}: {raised.value}".replace("torch.", ""))
        assert len(messages) == 1
        assert all(torch.equal(given[name].float(), before[name].float()) for name in ("k_cache", "v_cache"))
        lines += [message if len(message) < 118 else message.replace("; ", ";\n    ") for message in messages]
    assert_expected_inline(
        "\n".join(lines),
        """\
V: v is None; it must be given together with k
V: cu_seqlens_k_new is given; it must be None without new keys (k and v)
T: q has dtype float32; it must have k_cache's dtype, bfloat16
T: v_cache has dtype float32; it must have k_cache's dtype, bfloat16
T: k has dtype float32; with FP8 caches it must be one of float16, bfloat16, float8_e4m3fn
V: k_descale is given with bfloat16 caches; it must be None unless they are float8_e4m3fn
V: k_descale has shape (2,); it must be (batch, k_cache's heads) = (2, 2)
T: cache_seqlens has dtype float32; it must be one of int32, int64
V: cache_seqlens has shape (1,); it must be (q's batch,) = (2,)
V: cache_seqlens is on meta; it must be on q's device, cpu
V: q has shape (2, 4, 1, 64); with cu_seqlens_q it must be (tokens, heads, dim)
V: k_cache has shape (2, 2, 8, 64), read as (batch, heads, tokens, dim); its heads must divide q's 3
V: k_cache has shape (2, 2, 8, 64), read as (batch, heads, tokens, dim); its dim must be 32, as in q
V: v_cache has shape (2, 2, 9, 64), read as (batch, heads, tokens, dim); its tokens must be 8, as in k_cache
V: k_cache has shape (1, 2, 8, 64); without cache_batch_idx it must have a row for each of the 2 sequences
V: k has shape (1, 2, 1, 64), read as (batch, heads, tokens, dim); its batch must be 2, as in cache_seqlens
V: v has shape (2, 2, 2, 64), read as (batch, heads, tokens, dim); its tokens must be 1, as in k
V: v has shape (2, 2, 1, 32), read as (batch, heads, tokens, dim); its dim must be 64, as in v_cache
V: qv has shape (2, 4, 1, 32); it must be q's with v_cache's last size = (2, 4, 1, 64)
V: page_table has shape (2,); it must be (batch, pages a sequence)
V: rotary_sin is None; it must be given together with rotary_cos
V: rotary_cos has shape (8, 33); it must be (positions, pairs), with at most 32 pairs
V: num_splits is -1; it must be at least 1, or 0 to let the op choose
V: window_size is (-2, 0); it must be (left, right), each at least 0, or -1 for unbounded
V: k_cache has shape (2, 2, 8, 64) and strides (0, 512, 64, 1), so it overlaps itself;
    each element must have memory of its own
V: v_cache overlaps k_cache, so storing v would change the keys; they may share memory only in a call without k and v
V: cache_seqlens[1] is 8; it must be at least 0 and, with the sequence's new keys, at most the capacity of 8
V: cache_seqlens[0] is 4294967296; it must be at least 0 and, with the sequence's new keys, at most the capacity of 8
V: cache_leftpad[1] is -1; it must be from 0 to the capacity of 8
V: cache_batch_idx[1] is 2; it must be one of the 2 rows of the caches
V: page_table[2, 0] is 2; it must be one of the 2 pages of the caches, since it is in use
V: rotary_seqlens[1] is 8; it must keep the sequence's queries and new keys within the 8 positions of rotary_cos
V: cu_seqlens_q[2] is 1; it must never fall, and stay from 0 to the 2 tokens of q""",
    )


def test_rotary_options_without_tables_are_unused(device):
    unused = {"rotary_seqlens": torch.tensor([-5], device=device), "rotary_interleaved": False}
    assert torch.equal(kvcache(**arguments(device), **unused), kvcache(**arguments(device)))


def test_caches_that_are_only_read_may_overlap(device):
    given = arguments(device) | {"k": None, "v": None}
    shared = given["k_cache"][:1].expand(2, -1, -1, -1)
    want = kvcache(**given | {"k_cache": shared.contiguous(), "v_cache": shared.contiguous()})
    assert torch.equal(kvcache(**given | {"k_cache": shared, "v_cache": shared}), want)


@pytest.mark.parametrize("run", [kvcache, with_gradient_wanted])
def test_only_a_store_bumps_the_caches_versions(device, run):
    given = arguments(device)
    caches = given["k_cache"], given["v_cache"]
    run(**given | {"k": None, "v": None})
    assert [x._version for x in caches] == [0, 0]
    run(**given)
    assert all(x._version > 0 for x in caches)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_call_that_wants_gradients_runs_and_raises_in_the_backward(device, name):
    given, plain = arguments(device), arguments(device)
    given[name].requires_grad_()
    out, lse = kvcache_with_lse(**given)
    torch.testing.assert_close((out, lse), kvcache_with_lse(**plain), rtol=0, atol=0)
    torch.testing.assert_close(given, plain, rtol=0, atol=0)
    assert not given["k_cache"].requires_grad
    with pytest.raises(NotImplementedError, match="kvcache is for inference, and has no gradient"):
        out.sum().backward()


def test_a_cache_that_requires_grad_is_not_written(device):
    given = arguments(device)
    given["v_cache"].requires_grad_()
    with pytest.raises(ValueError, match="v_cache requires grad"):
        kvcache(**given)
    torch.testing.assert_close(given, arguments(device), rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(kvcache(**given), kvcache(**arguments(device)))


def test_forward_mode_raises(device):
    given = arguments(device)
    q = given.pop("q")
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(lambda q: kvcache(q, **given), (q,), (q,))


def test_vmap_raises(device):
    given = arguments(device)
    with pytest.raises(RuntimeError, match="attn::kvcache"):
        torch.vmap(lambda q: kvcache(q, **given))(given.pop("q")[None])


@pytest.mark.parametrize(
    ("cache_dtype", "dtype"), [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float32), (E4M3, torch.float16)]
)
def test_autocast_casts_the_tokens_to_suit_the_caches(device, cache_dtype, dtype):
    given = arguments(device, torch.float32) | {"backend": "torch"}
    given |= {name: given[name].to(cache_dtype) for name in ("k_cache", "v_cache")} | {"k": given["k"].half()}
    plain = copy.deepcopy(given) | {name: given[name].to(dtype) for name in "qkv"}
    with torch.autocast(device.type, torch.float16):
        assert explain(kvcache, **given).call.dtype == dtype
        out = kvcache(**given)
    torch.testing.assert_close(out, kvcache(**plain), rtol=0, atol=0)
    assert all(torch.equal(given[name].float(), plain[name].float()) for name in ("k_cache", "v_cache"))


def test_explain_names_the_back_end_and_stores_nothing(device, backends_run):
    given = arguments(device)
    choices = [explain(op, **given) for op in (kvcache, torch.ops.attn.kvcache, kvcache_with_lse)]
    torch.testing.assert_close(given, arguments(device), rtol=0, atol=0)
    kvcache(**given)
    assert {(choice.backend, choice.precision) for choice in choices} == {(*backends_run, "exact")}
