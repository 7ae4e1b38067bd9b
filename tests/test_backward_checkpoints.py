"""A training step under activation checkpointing, torch.compile and CUDA graphs."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torch_attn_ops import CHECKPOINT_OPS, dispatch, flash, fp8, sage

from .conftest import skip_without_fp8, with_fp8
from .ops_helpers import bounds, qkv, randn, relative_error

FAMILIES = {"flash": flash, "sage": functools.partial(sage, precision="int8"), "fp8": fp8}


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return {"use_reentrant": False, "context_fn": contexts}


def all_but_attention(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_RECOMPUTE if op in CHECKPOINT_OPS else CheckpointPolicy.PREFER_SAVE


# checkpoint's arguments, and how many times attention then runs forwards.
CHECKPOINTS = {
    "reentrant": ({"use_reentrant": True}, 2),
    "non-reentrant": ({"use_reentrant": False}, 2),
    "saving attention": (selective(list(CHECKPOINT_OPS)), 1),
    "recomputing attention": (selective(all_but_attention), 2),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def forwards(monkeypatch):
    calls, run = [], dispatch.forward
    monkeypatch.setattr(dispatch, "forward", lambda *args: (calls.append(args[0]), run(*args)))
    return calls


def block(q, k, v):
    return flash(q * 2, k, v, dropout_p=0.5, deterministic=True).sin()


def step(function, inputs):
    torch.manual_seed(0)
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    out.float().square().sum().backward()
    return [out.detach(), *[x.grad for x in leaves]]


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.usefixtures("one_backend")
def test_a_checkpoint_changes_no_bit(device, forwards, kind):
    how, runs = CHECKPOINTS[kind]
    inputs = qkv(device)
    ours = step(lambda *x: checkpoint(block, *x, **how), inputs)
    assert len(forwards) == runs
    torch.testing.assert_close(ours, step(block, inputs), rtol=0, atol=0)


def test_saved_attention_keeps_its_dropout_when_the_generator_has_moved(device):
    how, inputs = CHECKPOINTS["saving attention"][0] | {"preserve_rng_state": False}, qkv(device)
    torch.testing.assert_close(
        step(lambda *x: checkpoint(block, *x, **how), inputs), step(block, inputs), rtol=0, atol=0
    )


def test_a_policy_saves_a_call_that_needs_no_gradient(device, forwards):
    q, k, v = qkv(device)
    how = CHECKPOINTS["saving attention"][0]
    step(lambda x: checkpoint(lambda x: flash(q, k, v) * x, x, **how), [q])
    assert len(forwards) == 1


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_compiled_checkpoint_keeps_its_dropout(device, forwards, kind):
    how, runs = CHECKPOINTS[kind]
    q, eye = torch.zeros(2, 1, 2, 64, 64, dtype=torch.bfloat16, device=device)
    eye = eye + torch.eye(64).to(eye)  # each output is then one weight, and so is each entry of v's gradient

    def attention(v):
        return flash(q, q, v * 2, dropout_p=0.5, deterministic=True)

    backend = "inductor" if device.type == "cuda" else "aot_eager_decomp_partition"
    compiled = torch.compile(lambda v: checkpoint(attention, v, **how), fullgraph=True, backend=backend)
    out = compiled(v := eye.clone().requires_grad_())
    out.backward(eye)
    assert len(forwards) == runs
    assert (out == 0).float().mean().item() == pytest.approx(0.5, abs=0.05)
    torch.testing.assert_close(v.grad, out.mT)


@pytest.mark.parametrize(("family", "dynamic"), [("flash", False), ("sage", True), with_fp8("fp8", True)])
def test_compiled_training_under_autocast_has_eagers_gradients(device, family, dynamic):
    def layer(x, weight):
        with torch.autocast(device.type, torch.bfloat16):
            q, k, v = (x @ weight).unflatten(-1, (3, 2, 64)).unbind(2)
            return FAMILIES[family](q, k, v, tensor_layout="NHD", is_causal=True, deterministic=True)

    backend = "inductor" if device.type == "cuda" else "aot_eager"  # on a CPU, Inductor needs a C++ compiler
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=backend)
    torch._dynamo.utils.counters.clear()
    for length in (33, 130) if dynamic else (33,):
        x, weight = randn((2, length, 16), (16, 3 * 2 * 64), device=device)
        inputs = x, weight / 4
        assert max(map(relative_error, step(compiled, inputs), step(layer, inputs))) < 2**-9
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def captured(function):
    """(graph, results), after the warm-up on a side stream that a captured backward needs."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, function()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "packed"), [("flash", True), ("sage", False), ("fp8", False)])
@pytest.mark.backward
def test_a_captured_step_follows_new_inputs_and_lengths(device, backend, family, packed):
    skip_without_fp8(family)
    names = ("cu_seqlens_q", "cu_seqlens_k") if packed else ("seqused_q", "seqused_k")
    shapes = [(600, heads, 64) if packed else (2, heads, 300, 64) for heads in (4, 2, 2, 4)]

    def draw(seed, *sides):
        lengths = [bounds(side, device) if packed else torch.tensor(side, device=device) for side in sides]
        return randn(*shapes, device=device, dtype=torch.bfloat16, seed=seed) + lengths

    def gradients():
        leaves, lengths = [x.detach().requires_grad_() for x in static[:3]], dict(zip(names, static[4:], strict=True))
        out = FAMILIES[family](*leaves, is_causal=True, deterministic=True, backend=backend, **lengths)
        return out.detach(), *torch.autograd.grad(out, leaves, static[3])

    static = draw(0, [300, 300], [300, 300])
    graph, results = captured(gradients)
    for new in draw(1, [1, 257], [130, 299]), draw(2, [200, 0], [70, 5]):
        for old, values in zip(static, new, strict=True):
            old.copy_(values)
        graph.replay()
        if backend == "torch":  # in a capture that one pads the sequences otherwise, which changes the order of sums
            assert max(map(relative_error, results, gradients())) < 2**-9
        else:
            torch.testing.assert_close(results, gradients(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.backward
def test_each_replay_of_a_step_has_its_own_dropout_in_both_passes(device, backend):
    q, eye = torch.zeros(2, 1, 2, 64, 64, dtype=torch.bfloat16, device=device)
    eye = eye + torch.eye(64).to(eye)

    def gradient():
        out = flash(q, q, v := eye.clone().requires_grad_(), dropout_p=0.5, deterministic=True, backend=backend)
        return out.detach(), *torch.autograd.grad(out, v, eye)

    graph, (out, grad) = captured(gradient)
    masks = []
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(grad, out.mT)
        masks.append(out != 0)
    for share in *masks, masks[0] == masks[1]:
        assert share.float().mean().item() == pytest.approx(0.5, abs=0.05)
