"""Calls on a KV cache under opcheck, torch.compile and torch.export: the caches are written in place, never copied."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from torch_attn_ops import dispatch, kvcache, kvcache_with_lse

from .cache_cases import EVERY_FEATURE, FP8, SHORT, assert_same_results, case, check
from .cache_oracle import E4M3, bits
from .ops_helpers import randn

# The shape of a buffer of (batch, capacity) and its K and V. The batch is the first dimension but where K and V are.
POOLS = {
    "outermost": (lambda b, n: (2, b, 2, n, 64), lambda pool: (pool[0], pool[1])),
    "by_row": (lambda b, n: (b, 2, 2, n, 64), lambda pool: pool.unbind(1)),
    "by_slot": (lambda b, n: (b, 2, n, 2, 64), lambda pool: pool.unbind(3)),
    "by_channel": (lambda b, n: (b, 2, n, 128), lambda pool: (pool[..., :64], pool[..., 64:])),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def addresses(monkeypatch):
    """Those of the caches that the real ops have been given. A copy would have another."""
    seen, use_cache = set(), dispatch.use_cache

    def watched(call, tensors, out, lse):
        seen.update(x.data_ptr() for x in (tensors.k_cache, tensors.v_cache) if x is not None)
        use_cache(call, tensors, out, lse)

    monkeypatch.setattr(dispatch, "use_cache", watched)
    return seen


def tokens(device, batch, seed=0):
    q, k, v = randn((batch, 4, 1, 64), *[(batch, 2, 1, 64)] * 2, device=device, dtype=torch.bfloat16, seed=seed)
    return q, k, v, torch.arange(3, 3 + batch, device=device, dtype=torch.int32)


def step(q, k, v, lengths, k_cache, v_cache):
    return kvcache(q, k_cache, v_cache, lengths, k=k, v=v)


class Step(torch.nn.Module):
    def __init__(self, split):
        super().__init__()
        self.split = split

    def forward(self, q, k, v, lengths, pool):
        return step(q, k, v, lengths, *self.split(pool))


def assert_in_place(traced, inputs, pool, split, addresses):
    """`traced(*inputs, pool)` gives the eager bits, in the result and all of the pool's storage, without a copy."""
    twin = copy.deepcopy(pool)
    want = step(*inputs, *split(twin))
    assert not torch.equal(twin, pool)
    addresses.clear()
    assert torch.equal(traced(*inputs, pool), want)
    assert torch.equal(*(x.new_empty(0).set_(x.untyped_storage()) for x in (pool, twin)))
    assert addresses == {cache.data_ptr() for cache in split(pool)}


@pytest.mark.parametrize(
    ("kind", "passed", "dynamic"),
    [
        ("outermost", "whole", True),
        ("outermost", "as_views", False),
        ("by_row", "as_views", False),
        ("by_slot", "whole", False),
        ("by_slot", "as_views", True),
        ("by_channel", "whole", False),
        ("by_channel", "as_views", True),
    ],
)
def test_views_of_one_buffer_compile_in_place(device, addresses, kind, passed, dynamic):
    (shape, split), counter = POOLS[kind], CompileCounterWithBackend("inductor")
    compiled = torch.compile(
        Step(split) if passed == "whole" else step, backend=counter, fullgraph=True, dynamic=dynamic
    )
    traced = compiled if passed == "whole" else lambda *args: compiled(*args[:-1], *split(args[-1]))
    for seed, (batch, capacity) in enumerate([(3, 20), (5, 28) if dynamic else (3, 20)]):
        (pool,) = randn(shape(batch, capacity), device=device, dtype=torch.bfloat16)
        assert_in_place(traced, tokens(device, batch, seed), pool, split, addresses)
    assert counter.frame_count == 1


@pytest.mark.uninterpreted
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_every_back_end_writes_a_paged_fp8_pool_in_place_from_one_graph(backend, device, addresses, dynamic):
    def attend(pool, arguments):
        return kvcache_with_lse(k_cache=pool[:, 0], v_cache=pool[:, 1], **arguments, is_causal=True, backend=backend)

    def pooled(arguments):
        return torch.stack([bits(arguments[name]) for name in ("k_cache", "v_cache")], 1)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=dynamic)
    for seed, length in enumerate([70, 77, 125, 126, 127, 128, 129, 200, 253, 257] if dynamic else [70, 70]):
        eager = case(device, [length, 0, 37], SHORT, SHORT, dim=128, page_size=16, seed=seed, **FP8)
        pool = pooled(eager).view(E4M3)
        addresses.clear()
        got = compiled(pool, {name: x for name, x in eager.items() if not name.endswith("_cache")})
        assert addresses == {cache.data_ptr() for cache in pool.unbind(1)}
        assert_same_results(got, check(eager | {"is_causal": True}, backend))
        assert torch.equal(bits(pool), pooled(eager))
    assert counter.frame_count == 1


@pytest.mark.parametrize(("kind", "dynamic"), [("by_row", True), ("by_channel", False)])
def test_one_compiled_function_serves_each_layer_of_a_pool(device, addresses, kind, dynamic):
    shape, split = POOLS[kind]
    compiled = torch.compile(Step(split), fullgraph=True, dynamic=dynamic)
    (layers,) = randn((3, *shape(3, 20)), device=device, dtype=torch.bfloat16)
    for layer in 1, 2, 0:
        assert_in_place(compiled, tokens(device, 3, layer), layers[layer], split, addresses)


def test_steps_and_layers_of_one_graph_keep_their_order(device, addresses):
    def decode(q, k, v, lengths, caches):
        for filled in lengths:
            for k_cache, v_cache in caches:
                q = step(q, k, v, filled, k_cache, v_cache)
        return q

    caches = [randn(*[(3, 2, 20, 64)] * 2, device=device, dtype=torch.bfloat16, seed=seed) for seed in range(2)]
    twins, (*inputs, lengths) = copy.deepcopy(caches), tokens(device, 3)
    inputs.append([lengths, lengths - 1])  # the second step overwrites a slot that the first has read
    with torch.inference_mode():
        got = torch.compile(decode, fullgraph=True)(*inputs, caches)
    assert addresses == {x.data_ptr() for pair in caches for x in pair}
    torch.testing.assert_close((got, caches), (decode(*inputs, twins), twins), rtol=0, atol=0)


def test_values_that_are_the_keys_first_channels_compile(device, addresses):
    def attend(q, cache, lengths):
        return kvcache(q, cache, cache[..., :64], lengths)

    q, cache = randn((3, 4, 1, 128), (3, 1, 20, 128), device=device, dtype=torch.bfloat16)
    lengths = tokens(device, 3)[3]
    got = torch.compile(attend, fullgraph=True, dynamic=True)(q, cache, lengths)
    assert addresses == {cache.data_ptr()}
    assert torch.equal(got, kvcache(q, cache, cache[..., :64].clone(), lengths))
    with pytest.raises(Exception, match="v_cache overlaps k_cache"):
        torch.compile(
            lambda: kvcache(q, cache, cache[..., :64], lengths, k=q[:, :1], v=q[:, :1, :, :64]), fullgraph=True
        )()


def test_a_byte_buffer_must_be_viewed_as_fp8_outside_the_graph(device, addresses):
    def split(pool):
        return pool.view(torch.float8_e4m3fn).unbind(1)

    pool, inputs = torch.zeros(3, 2, 2, 20, 64, dtype=torch.uint8, device=device), tokens(device, 3)
    with pytest.raises(Exception, match="make that view outside the function"):
        torch.compile(Step(split), fullgraph=True)(*inputs, pool)
    compiled = torch.compile(step, fullgraph=True)
    assert_in_place(lambda *args: compiled(*args[:-1], *split(args[-1])), inputs, pool, split, addresses)


def test_a_view_must_be_detached_outside_the_graph(device):
    (pool,) = randn((2, 3, 2, 20, 64), device=device, dtype=torch.bfloat16)
    with pytest.raises(Exception, match="make that view outside the function"):
        torch.compile(Step(lambda pool: [x.detach() for x in pool]), fullgraph=True)(*tokens(device, 3), pool)


def reloaded(program):
    stored = io.BytesIO()
    torch.export.save(program, stored)
    stored.seek(0)
    return torch.export.load(stored)


@pytest.mark.parametrize(("kind", "dynamic"), [("outermost", False), ("by_channel", True)])
def test_exported_programs_write_in_place(device, addresses, kind, dynamic):
    shape, split = POOLS[kind]

    def inputs(batch):
        return tokens(device, batch), *randn(shape(batch, 20), device=device, dtype=torch.bfloat16)

    example, pool = inputs(3)
    sizes = [{0: Dim.DYNAMIC}] * 5 if dynamic else None
    program = torch.export.export(Step(split), (*example, pool), dynamic_shapes=sizes)
    assert_in_place(reloaded(program).module(), *inputs(3 + dynamic), split, addresses)
    # Decomposing makes a program functional. It is the compiler that makes its writes in place again.
    decomposed = reloaded(program.run_decompositions())
    assert decomposed.graph_module.code.count("attn._cache_append") == 2
    assert_in_place(torch.compile(decomposed.module(), fullgraph=True), *inputs(3 + dynamic), split, addresses)


def test_a_traced_call_that_fails_has_written_nothing(device):
    """Sizes that tracing leaves open are checked by the first step, V's too."""
    q, k, v, lengths = tokens(device, 3)
    caches = randn((3, 2, 20, 64), (3, 2, 21, 64), device=device, dtype=torch.bfloat16)
    before = copy.deepcopy(caches)
    with pytest.raises(ValueError, match="its tokens must be 20, as in k_cache"):
        torch.compile(step, fullgraph=True, dynamic=True)(q, k, v, lengths, *caches)
    torch.testing.assert_close(caches, before, rtol=0, atol=0)


def test_a_compiled_call_that_wants_gradients_raises_only_in_a_backward(device, addresses):
    q, k, v, lengths = tokens(device, 3)
    caches = randn(*[(3, 2, 20, 64)] * 2, device=device, dtype=torch.bfloat16)
    out = torch.compile(step, fullgraph=True)(q, k.requires_grad_(), v, lengths, *caches)
    assert addresses == {x.data_ptr() for x in caches}
    assert torch.equal(caches[0][1, :, 4], k[1, :, 0])
    with pytest.raises(NotImplementedError, match="kvcache is for inference"):
        out.sum().backward()


def sample(kind, device):
    """Without NaN or FP8, which opcheck cannot compare. The torch back end has no variants to compile."""
    options = {} if kind == "plain" else EVERY_FEATURE | {"cache_dtype": None, "descales": "", "backend": "torch"}
    arguments = case(device, queries=[1, 2, 0] if kind == "packed" else 2, new=2, filler=0.0, **options)
    arguments["q"].nan_to_num_()
    return [arguments.pop(name) for name in ("q", "k_cache", "v_cache", "cache_seqlens")], arguments


@pytest.mark.parametrize(("name", "kind"), [("kvcache", "plain"), ("kvcache_with_lse", "packed")])
def test_opcheck(device, name, kind):
    inputs, options = sample(kind, device)
    torch.library.opcheck(getattr(torch.ops.attn, name).default, tuple(x.clone() for x in inputs), options)


def test_opcheck_inner_ops(device):
    (q, k_cache, v_cache, lengths), options = sample("plain", device)
    appending = k_cache.clone(), None, "k", list(v_cache.shape), q, lengths
    torch.library.opcheck(torch.ops.attn._cache_append.default, appending, options)
    torch.library.opcheck(torch.ops.attn._cache_attend.default, (q, k_cache, v_cache, lengths, False), options)


@pytest.mark.parametrize("kind", ["plain", "NHD", "packed"])
def test_fake_strides_equal_real_ones(device, kind):
    def layouts():
        results = kvcache(*inputs, **options), *kvcache_with_lse(*inputs, **options)
        return [(x.shape, x.stride(), x.dtype, x.device) for x in results]

    inputs, options = sample(kind, device)
    inputs[0] = inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
    real = layouts()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layouts() == real


def test_every_option_compiles(device):
    arguments = case(device, queries=[1, 2, 0], new=[2, 0, 1], **EVERY_FEATURE, backend="torch")
    twin = copy.deepcopy(arguments)
    got = torch.compile(kvcache_with_lse, fullgraph=True, dynamic=True)(**arguments)
    torch.testing.assert_close(got, kvcache_with_lse(**twin), rtol=0, atol=0)
    for name in "k_cache", "v_cache":
        assert torch.equal(arguments[name].view(torch.uint8), twin[name].view(torch.uint8))
