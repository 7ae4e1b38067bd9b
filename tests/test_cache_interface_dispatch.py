"""What dispatch hands to a kernel back end for a call on a KV cache, and what the torch back end reads and holds."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_attn_ops import explain, kvcache, kvcache_with_lse, rotary
from torch_attn_ops.backends import torch as plain
from torch_attn_ops.backends.torch import cache as torch_cache
from torch_attn_ops.dispatch import cache, choice
from torch_attn_ops.dispatch import rotary as dispatch_rotary
from torch_attn_ops.dispatch.operands import has_aligned_rows
from torch_attn_ops.meta import lengths

from .cache_cases import EVERY_FEATURE, case, check


@pytest.fixture
def handed(monkeypatch):
    """The tensors of each call of a kernel back end. The torch back end stands in for both. Lengths go unchecked."""
    calls = []

    def recorded(serve):
        return lambda call, device, tensors, *outs: (calls.append(tensors), serve(call, device, tensors, *outs))

    entries = {"cache_refusals": plain.cache_refusals, "rotary_refusals": plain.rotary_refusals}
    stand_in = SimpleNamespace(use_cache=recorded(plain.use_cache), turn=recorded(plain.turn), **entries)
    for module in cache, choice, dispatch_rotary:
        monkeypatch.setattr(module, "backend_named", lambda name: stand_in)
    monkeypatch.setattr(lengths, "_may_read", lambda device: False)
    monkeypatch.setattr(choice, "_choose", choice._choose.__wrapped__)
    return calls


def test_operands_that_are_fine_are_not_copied(device, handed):
    arguments = case(device, new=1, **EVERY_FEATURE)
    arguments["k_descale"] = torch.ones((), device=device).expand(3, 2)
    for name in "page_table", "rotary_cos":
        arguments[name] = arguments[name].repeat(1, 2)[:, arguments[name].shape[1] :]
    kvcache(**arguments, backend="cuda")
    (tensors,) = handed
    given = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    assert {name: getattr(tensors, name).data_ptr() for name in given} == {n: x.data_ptr() for n, x in given.items()}


def test_other_operands_are_converted(device, handed):
    arguments = case(device, new=1, dim=20, page_size=4, rotary_dim=8, sinks=True)
    arguments |= {"cache_seqlens": arguments["cache_seqlens"].long(), "sinks": arguments["sinks"].half()}
    arguments |= {
        "page_table": arguments["page_table"].T.contiguous().T,
        "rotary_sin": arguments["rotary_sin"].double(),
    }
    check(arguments, "triton")
    (tensors,) = handed
    assert all(has_aligned_rows(x) for x in (tensors.q, tensors.k, tensors.v))
    assert tensors.k_cache is arguments["k_cache"]
    assert tensors.rotary_seqlens is tensors.cache_seqlens
    assert [(x.dtype, x.stride(-1)) for x in (tensors.cache_seqlens, tensors.page_table)] == [(torch.int32, 1)] * 2
    assert {x.dtype for x in (tensors.rotary_cos, tensors.rotary_sin, tensors.sinks)} == {torch.float32}


@pytest.mark.parametrize("name", ["cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table", "rotary_seqlens"])
@pytest.mark.parametrize("excess", [2**32, -(2**32)])
def test_int64_faults_survive_narrowing(device, handed, name, excess):
    arguments = case(device, new=1, page_size=16, leftpad=[1, 0, 2], rotary_dim=8, rotary_seqlens=[1, 2, 3])
    arguments["cache_batch_idx"] = torch.arange(3, device=device)
    arguments[name] = arguments[name].long()
    arguments[name][2] += excess
    assert kvcache(**arguments, backend="cuda").isnan().flatten(1).all(1).tolist() == [False, False, True]


def test_unaligned_caches_pass_cuda_over_unless_it_is_named(device, handed):
    arguments = case(device, new=2, dim=20)
    assert explain(kvcache, **case(device)).backend == "cuda"
    assert "16-byte aligned" in explain(kvcache, **arguments).refusals["cuda"][0]
    check(arguments, "cuda")
    assert has_aligned_rows(handed[0].k_cache)
    assert has_aligned_rows(handed[0].v_cache)


def test_copies_go_back_into_caches_from_inference_mode(device, handed):
    arguments = case(device, new=2, dim=20)
    with torch.inference_mode():
        arguments |= {name: arguments[name].clone() for name in ("k_cache", "v_cache")}
    check(arguments, "cuda")


def test_kernels_get_nothing_that_is_empty(device, handed):
    check(case(device, queries=0, new=0), "cuda")
    check(case(device, cached=[0, 0], heads=0, new=1), "cuda")
    arguments = case(device, cached=[0, 0], page_size=4, sinks=True)
    out, lse = kvcache_with_lse(**arguments | {n: arguments[n][:0] for n in ("k_cache", "v_cache")}, backend="cuda")
    assert not out.any()
    assert torch.equal(lse, arguments["sinks"].expand(2, -1)[..., None])
    assert not handed
    check(case(device, queries=0, new=2), "cuda")
    check(case(device, new=0), "cuda")
    assert [tensors.k is None for tensors in handed] == [False, True]


def test_one_rotary_offset_serves_the_batch(device, handed):
    x, table = torch.ones(3, 2, 5, 16, device=device), torch.rand(9, 4, device=device)
    out = rotary(x, table, table, offsets=torch.tensor(4, device=device), backend="cuda")
    assert (handed[0].offsets.tolist(), handed[0].offsets.stride(), handed[0].offsets.dtype) == (
        [4] * 3,
        (1,),
        torch.int32,
    )
    assert torch.equal(out, rotary(x, table[4:], table[4:], backend="torch"))


@pytest.fixture
def as_if_capturing(monkeypatch):
    monkeypatch.setattr(torch_cache, "is_capturing", lambda device: True)
    monkeypatch.setattr(lengths, "_may_read", lambda device: False)


@pytest.mark.usefixtures("as_if_capturing")
@pytest.mark.parametrize("queries", [2, [1, 9, 0]], ids=["dense", "packed"])
class TestTorchInACapture:
    def test_nothing_is_read_back(self, queries):
        arguments = case("meta", queries=queries, new=queries, **EVERY_FEATURE)  # reading a meta tensor raises
        assert kvcache(**arguments, backend="torch").shape == arguments["q"].shape

    @pytest.mark.parametrize("faulty", [(), (0,), (0, 1, 2)], ids=str)
    @pytest.mark.parametrize("options", [{"num_splits": 1}, EVERY_FEATURE], ids=["alone", "everything"])
    def test_results_and_faults(self, device, queries, options, faulty):
        arguments = case(device, queries=queries, new=queries, **options)
        arguments["cache_seqlens"][list(faulty)] = 10**6
        check(arguments, "torch", faulty)


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result) and op._schema.returns[0].alias_info is None:
            self.elements = max(self.elements, result.numel())
        return result


def test_torch_holds_only_what_is_in_use(device):
    arguments = case(device, cached=[900] + [3] * 63, new=1, kv_heads=1, dim=8, page_size=256, capacity=1024)
    call, out = explain(kvcache, **arguments, backend="torch").call, torch.empty_like(arguments["q"])
    with LargestAllocation() as largest:
        plain.use_cache(call, None, torch_cache.CacheTensors(**arguments), out, None)
    assert 900 * 8 <= largest.elements <= 2 * 901 * 8
