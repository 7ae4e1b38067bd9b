"""`torch.func`'s transforms and `torch.vmap`, against a loop of ordinary calls and autograd."""

import pytest
import torch
from torch import func

from torch_attn_ops import dispatch, flash, flash_with_lse, fp8, merge, rotary, sage

from . import oracle
from .conftest import with_fp8
from .ops_helpers import bounds, qkv, randn, relative_error

pytestmark = pytest.mark.filterwarnings("error:.*performance drop", "ignore:.*slow, plain PyTorch")

SAMPLES = 3
DENSE = {"q": (2, 4, 5, 3), "k": (2, 2, 6, 3), "v": (2, 2, 6, 2)}
NHD = {"q": (2, 5, 4, 3), "k": (2, 6, 2, 3), "v": (2, 6, 2, 2)}
PACKED = {"q": (7, 4, 3), "k": (8, 2, 3), "v": (8, 2, 2)}
LENGTHS = {
    "seqused_k": [[6, 2], [1, 3], [4, 4]],
    "cu_seqlens_q": [[0, 2, 6], [0, 7, 7], [0, 1, 3]],
    "cu_seqlens_k": [[0, 3, 8], [0, 2, 5], [0, 4, 8]],
}
# The shapes of a sample, what is mapped, the lengths, other options, and how many calls each pass makes.
CASES = {
    "all": (DENSE, "q k v", "", {"is_causal": True}, 1),
    "q alone": (DENSE | {"alibi_slopes": (4,)}, "q", "seqused_k", {"window_size": (2, 1)}, 1),
    "shared mask": (DENSE | {"attn_mask": (5, 6)}, "k", "", {}, 1),
    "shared mask of a batch": (NHD | {"attn_mask": (2, 1, 1, 6)}, "q v", "", {"tensor_layout": "NHD"}, 1),
    "terms": (DENSE | {"attn_mask": (4, 5, 1), "alibi_slopes": (4,)}, "attn_mask alibi_slopes", "", {}, 1),
    "lengths": (DENSE, "seqused_k", "seqused_k", {}, 1),
    "sinks": (DENSE | {"sinks": (4,), "attn_mask": (6,), "alibi_slopes": (2, 4)}, "sinks", "seqused_k", {}, 1),
    "shared sinks": (NHD | {"sinks": (4,), "alibi_slopes": (4,)}, "q k v", "", {"tensor_layout": "NHD"}, 1),
    "sinks and lengths": (DENSE | {"sinks": (4,)}, "q seqused_k", "seqused_k", {}, SAMPLES),
    "packed": (PACKED | {"sinks": (4,), "alibi_slopes": (4,)}, "q v", "cu_seqlens_q cu_seqlens_k", {}, 1),
    "packings": (PACKED | {"sinks": (4,)}, "k cu_seqlens_q", "cu_seqlens_q cu_seqlens_k", {}, SAMPLES),
}


def mapped_inputs(shapes, mapped, lengths, device):
    """The tensors by name, mapped along their last dimension; their `in_dims`; and each sample's."""
    stacks = randn(*[(*shape, SAMPLES) for shape in shapes.values()], device=device, dtype=torch.float64)
    tensors = dict(zip(shapes, stacks, strict=True))
    tensors |= {name: torch.tensor(LENGTHS[name], device=device).T for name in lengths.split()}
    dims = {name: -1 if name in mapped.split() else None for name in tensors}
    tensors = {name: x if dims[name] else x[..., 0] for name, x in tensors.items()}
    samples = [{name: x[..., at] if dims[name] else x for name, x in tensors.items()} for at in range(SAMPLES)]
    return tensors, dims, samples


def stacked(results):
    return [torch.stack(each) for each in zip(*results, strict=True)]


@pytest.fixture
def passes(monkeypatch):
    names = []

    def watch(name, run):
        monkeypatch.setattr(dispatch, name, lambda *args, **how: (names.append(name), run(*args, **how)))

    watch("forward", dispatch.forward)
    watch("backward", dispatch.backward)
    return names


@pytest.mark.parametrize("case", CASES)
def test_vmap_and_per_sample_gradients(device, passes, case):
    *what, options, calls = CASES[case]
    tensors, dims, samples = mapped_inputs(*what, device)
    learnt = [name for name in what[0] if name != "alibi_slopes"]

    def loss(attention, given):
        return sum(x.sin().sum() for x in attention(**given, **options))

    def gradients(given):
        return list(func.grad(lambda x: loss(flash_with_lse, given | x))({n: given[n] for n in learnt}).values())

    def expected_gradients(given):
        leaves = {name: given[name].detach().requires_grad_() for name in learnt}
        return torch.autograd.grad(loss(oracle.attention, given | leaves), list(leaves.values()))

    expected = stacked(oracle.attention(**sample, **options) for sample in samples)
    torch.testing.assert_close(list(torch.vmap(lambda x: flash_with_lse(**x, **options), (dims,))(tensors)), expected)
    torch.testing.assert_close(torch.vmap(lambda x: flash(**x, **options), (dims,))(tensors), expected[0])
    passes.clear()
    torch.testing.assert_close(torch.vmap(gradients, (dims,))(tensors), stacked(map(expected_gradients, samples)))
    assert passes == ["forward"] * calls + ["backward"] * calls


@pytest.mark.parametrize("family", [flash, sage, with_fp8(fp8)])
def test_per_sample_gradients_on_the_kernels(device, family):
    options = {"is_causal": True, "deterministic": True} | ({"precision": "int8"} if family is sage else {})
    samples = [qkv(device, 70, 150, grad=True, seed=seed) for seed in range(SAMPLES)]

    def loss(q, k, v):
        return family(q, k, v, **options).float().square().sum()

    ours = torch.vmap(func.grad(loss, (0, 1, 2)))(*[x.detach() for x in stacked(samples)])
    expected = stacked(torch.autograd.grad(loss(*sample), sample) for sample in samples)
    assert max(map(relative_error, ours, expected)) < 2**-8


def test_grad_vjp_and_jacrev(device):
    inputs = randn(*DENSE.values(), (5, 6), (4,), device=device, dtype=torch.float64)

    def derivatives(attention):
        def results(q, k, v, attn_mask, sinks):
            return attention(q, k, v, attn_mask=attn_mask, sinks=sinks, is_causal=True, softcap=2.0)

        outputs, pull = func.vjp(results, *inputs)
        of_lse = func.grad(lambda q: results(q, *inputs[1:])[1].sum())(inputs[0])
        return pull(outputs), of_lse, func.jacrev(results, tuple(range(5)))(*inputs)

    torch.testing.assert_close(derivatives(flash_with_lse), derivatives(oracle.attention))


def test_transforms_nest_and_leave_autograd_working(device):
    q, k, v = randn((2, 3, *DENSE["q"]), (3, *DENSE["k"]), DENSE["v"], device=device, dtype=torch.float64, grad=True)

    def derivatives(attention):
        def loss(q, k):
            inner = torch.vmap(lambda q, k: attention(q, k, v)[0])
            return torch.vmap(inner, (0, None))(q, k).square().sum()

        found, value = func.grad_and_value(loss)(q, k)
        return found, torch.autograd.grad(value, (q, k, v)), torch.autograd.grad(loss(q, k), (q, k, v))

    torch.testing.assert_close(derivatives(flash_with_lse), derivatives(oracle.attention))


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_vmap_over_nothing(device, dropout_p):
    q, k, v = qkv(device)
    gradient = func.grad(lambda q: flash(q, k, v, dropout_p=dropout_p).sum())
    assert torch.vmap(gradient, randomness="same")(q[None][:0]).shape == (0, *q.shape)


def test_vmap_reports_the_shapes_of_one_sample(device):
    q, k, v = qkv(device)
    with pytest.raises(ValueError, match=r"k has shape \(1, 2, 13, 64\).* must be 2"):
        torch.vmap(lambda q: flash(q, k[:1], v[:1]))(torch.stack([q] * 3))


def test_folding_keeps_a_mask_that_repeats_small(device, monkeypatch):
    sizes = []
    monkeypatch.setattr(dispatch, "forward", lambda call, x, *_: sizes.append(x.attn_mask.untyped_storage().nbytes()))
    q, k, v = qkv(device)
    mask = torch.ones(2, 1, 1, 13, dtype=torch.bool, device=device).expand(2, 4, 9, 13)
    torch.vmap(lambda q: flash(q, k, v, attn_mask=mask))(torch.stack([q] * 3))
    assert sizes == [3 * 2 * 13]


@pytest.mark.parametrize("maps_v", [False, True])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness(device, randomness, maps_v):
    q = torch.zeros(1, 2, 16, 16, dtype=torch.float64, device=device)
    eye = torch.eye(16).to(q).expand_as(q)  # each output is then one weight

    def weights(v):
        return flash(q, q, v if maps_v else eye, dropout_p=0.5)

    def with_gradient(v):
        out, pull = func.vjp(lambda v: flash(q, q, v, dropout_p=0.5), v if maps_v else eye)
        return out, pull(eye)[0]

    values = torch.stack([eye] * SAMPLES)
    out, grad = torch.vmap(with_gradient, randomness=randomness)(values)
    torch.testing.assert_close(grad, out.mT)
    for found in out, torch.vmap(weights, randomness=randomness)(values):
        assert len(found.unique(dim=0)) == (1 if randomness == "same" else SAMPLES)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(weights)(values)


@pytest.mark.usefixtures("one_backend")
def test_autocast_reaches_a_call_under_a_transform(device):
    q, k, v = qkv(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        expected = flash(q, k, v.bfloat16())
        mapped = torch.vmap(lambda q: flash(q, k, v.bfloat16()))(q[None])[0]
        out, pull = func.vjp(lambda q: flash(q, k, v.bfloat16()), q)
    torch.testing.assert_close((mapped, out), (expected, expected), rtol=0, atol=0)
    assert pull(out)[0].dtype == torch.float32


def test_merge_under_transforms(device):
    *outs, first, second = randn(*[(SAMPLES, 2, 4, 5, 3)] * 2, *[(SAMPLES, 2, 4, 5)] * 2, device=device)

    def loss(out, lse):
        return sum(x.sin().sum() for x in merge([outs[0][0], out], [first[0], lse]))

    def expected(*sample):
        leaves = [x.detach().requires_grad_() for x in sample]
        return torch.autograd.grad(loss(*leaves), leaves)

    ours = torch.vmap(func.grad(loss, (0, 1)))(outs[1], second)
    torch.testing.assert_close(list(ours), stacked(map(expected, outs[1], second)))
    ours = torch.vmap(loss, (0, None))(outs[1], second[0])
    torch.testing.assert_close(ours, torch.stack([loss(out, second[0]) for out in outs[1]]))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mapped", ["x", "x offsets", "cos sin"])
def test_rotary_under_transforms(device, mapped, packed):
    shapes = {"x": (5, 4, 6) if packed else (2, 4, 5, 6), "cos": (9, 2), "sin": (9, 2), "offsets": ()}
    tensors, dims, samples = mapped_inputs(shapes, mapped, "", device)
    options = {"cu_seqlens": bounds([3, 2], device)} if packed else {}

    def turned(given):
        return rotary(**given | {"offsets": given["offsets"].abs().mul(2).long().clamp(max=4)}, **options)

    def both(given):
        return turned(given), func.grad(lambda x: turned(given | {"x": x}).sin().sum())(given["x"])

    def expected(given):
        out = turned(given | {"x": (x := given["x"].detach().requires_grad_())})
        return out, *torch.autograd.grad(out.sin().sum(), x)

    torch.testing.assert_close(list(torch.vmap(both, (dims,))(tensors)), stacked(map(expected, samples)))


def test_higher_and_forward_derivatives_raise(device):
    q, k, v = randn(*DENSE.values(), device=device, dtype=torch.float64)

    def loss(q):
        return flash(q, k, v).square().sum()

    for transformed in func.grad(lambda q: func.grad(loss)(q).sum()), func.jacrev(func.jacrev(loss)):
        with pytest.raises(NotImplementedError, match="double backward"):
            transformed(q)
    pull = func.vjp(lambda q: flash(q, k, k), q)[1]
    for transformed in (
        func.jacfwd(loss),
        func.hessian(loss),
        lambda q: func.jvp(torch.vmap(loss), (q[None],), (q[None],)),
        lambda q: func.jvp(pull, (q,), (q,)),
    ):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            transformed(q)


@pytest.mark.parametrize("dynamic", [False, True])
def test_per_sample_gradients_compile(device, dynamic):
    torch.compiler.reset()
    q, k, v, mask = randn((SAMPLES, *DENSE["q"]), DENSE["k"], DENSE["v"], (5, 6), device=device, dtype=torch.float64)

    def loss(q, k, mask):
        return flash(q, k, v, attn_mask=mask).square().sum()

    def gradients(q, k, mask):
        return torch.vmap(func.grad(loss, (0, 1, 2)), (0, None, None))(q, k, mask)

    compiled = torch.compile(gradients, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(compiled(q, k, mask), gradients(q, k, mask))
