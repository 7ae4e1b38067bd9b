"""How `ring` and `ulysses` run: balance, overlap, memory, the kernels and the compiler. `_on_*` run on the ranks."""

# ruff: noqa: F811  (the fixtures are imported)

import contextlib
import re
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torch_attn_ops.backends import torch as plain
from torch_attn_ops.dispatch.choice import backend_named
from torch_attn_ops.integrations import context_parallel
from torch_attn_ops.integrations.context_parallel import _circuit, _runs, _transport
from torch_attn_ops.meta.arguments import Arguments

from . import oracle
from .cases import on_gpu, uniform
from .conftest import BACKENDS, HAS_GPU, TRAINING_BACKEND, is_offered
from .gradient_cases import dense, lengths_for, packed
from .parallel_cases import assert_solved, check, even_runs, lopsided_runs, normal, own_part, small, solve
from .ranks import Ranks, four, needs_gloo, ranks, two  # noqa: F401

pytestmark = needs_gloo
each_method = pytest.mark.parametrize("method", ["ring", "ulysses"])


def visible_scores(call):
    """With all scores zero, a row's denominator counts its keys."""
    q, k = (torch.zeros(1, 1, length, 1) for length in (call.q_len, call.k_len))
    return round(oracle.attention(q, k, k, is_causal=call.is_causal, align=call.align)[1].exp().sum().item())


def _on_balance(q_len, k_len, align, split):
    problem = small(q_len, k_len, (1, 1, 1), is_causal=True, align=align)
    with mock.patch.object(plain, "backward", wraps=plain.backward) as backward:
        with mock.patch.object(plain, "forward", wraps=plain.forward) as forward:
            context_parallel.ring(*own_part(problem, split).inputs, **problem.options)
        check("ring", problem, split)
    return [sum(visible_scores(each.args[0]) for each in spy.call_args_list) for spy in (forward, backward)]


@pytest.mark.parametrize("split", [even_runs, lopsided_runs])
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(("q_len", "k_len"), [(64, 64), (32, 72), (72, 32)])
def test_each_rank_gets_as_many_causal_scores(ranks, q_len, k_len, align, split):
    total = torch.ones(q_len, k_len).tril(k_len - q_len if align == "bottom_right" else 0).sum().item()
    assert ranks(_on_balance, q_len, k_len, align, split) == [[total / ranks.size] * 2] * ranks.size


def _on_overlap():
    events, pass_on = [], _circuit.pass_on

    def logged(letter, function):
        return lambda *args: (events.append(letter), function(*args))[1]

    with (
        mock.patch.object(_circuit, "pass_on", lambda *args: logged("w", logged("s", pass_on)(*args))),
        mock.patch.object(plain, "forward", logged("f", plain.forward)),
        mock.patch.object(plain, "backward", logged("b", plain.backward)),
    ):
        solve(context_parallel.ring, small())
    return "".join(events)


def test_a_transfer_starts_before_a_block_and_is_awaited_after_it(four):
    forward = "sfw" * 3 + "f"
    backward = "sfbsw" + "sfbwsw" * 2 + "fbws" + "w"  # the gradients are awaited and sent on in between
    assert four(_on_overlap) == [forward + backward] * 4


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.most = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.attn._ring_forward.default, torch.ops.attn._ring_backward.default):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        results = func(*args, **kwargs or {})
        for x in results if isinstance(results, tuple | list) else [results]:
            if isinstance(x, torch.Tensor) and id(storage := x.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.most = max(self.most, sum(self.live.values()))
        return results


def _on_memory(size, is_causal):
    group = dist.new_group(range(size))
    if dist.get_rank() >= size:
        return 0, 0, 0
    problem = own_part(small(32 * size, 32 * size, (1, 2, 2)), group=group)
    inputs = [x.clone().requires_grad_() for x in problem.inputs]
    grad_out = problem.grad_out.clone()
    with Peak() as forward:
        out = context_parallel.ring(*inputs, group=group, is_causal=is_causal)
    kept = sum(x.nbytes for x in out.grad_fn.saved_tensors if x is not None)
    with Peak() as backward:
        out.backward(grad_out)
    return forward.most, kept, backward.most


@pytest.mark.parametrize("is_causal", [False, True])
def test_memory_follows_the_run_and_not_the_sequence(four, is_causal):
    """The runs are as long in both groups, so keeping every block would cost the larger one a run's K and V more."""
    few, many = (torch.tensor(four(_on_memory, size, is_causal)).amax(0) for size in (3, 4))
    keys_and_values = 32 * 2 * (8 + 6) * 8
    assert (few > keys_and_values).all()
    assert (many <= few + keys_and_values / 4).all()


def problems_for(device, precision):
    """On kernels, a block's backward takes the whole row's out and lse. Few variants, since a GPU compiles each."""
    is_gpu = device.type == "cuda"
    (q_len, k_len), sizes = lengths_for(device), (2, 4, 2) if is_gpu else (1, 1, 1)
    how = {"sizes": sizes, "through_lse": False, "is_causal": True}
    problem = dense(device, q_len, k_len, sinks=uniform(device, sizes[1]) * 4, **how)
    problem.inputs[1][:, :, : k_len // 2] += 0.5
    yield problem
    if precision == "exact":
        mask = torch.zeros(q_len, k_len, dtype=torch.bfloat16, device=device)
        mask[3:9] = mask[12:, : k_len - 9] = torch.finfo(mask.dtype).min
        yield dense(device, q_len, k_len, attn_mask=mask, **how | {"is_causal": False})
    if precision == "exact" and is_gpu:  # these make many calls, and the interpreter is slow
        lengths = torch.tensor([[q_len - 3, 9], [k_len - 11, k_len]], device=device)
        yield dense(device, q_len, k_len, seqused_q=lengths[0], seqused_k=lengths[1], **how)
        yield packed(device, [q_len // 2, 0, 5], [9, 3, k_len // 2], sizes[1], is_causal=True, through_lse=False)


def _on_kernels(method, backend, precision, device):
    device, module = torch.device(device), backend_named(backend)
    for problem in problems_for(device, precision):
        # With the runs given, even one rank goes through the collectives.
        runs = {
            f"runs_{side}": lopsided_runs(problem.heads_first(x).shape[2], dist.get_world_size())
            for side, x in zip("qk", problem.inputs, strict=False)
        }
        with mock.patch.object(module, "backward", wraps=module.backward) as backward:
            check(method, problem, lopsided_runs, precision=precision, backend=backend, **runs)
        assert backward.called


@pytest.mark.skipif(HAS_GPU or "triton" not in BACKENDS, reason="needs Triton's interpreter")
@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_ring_on_interpreted_kernels(two, precision):
    two(_on_kernels, "ring", "triton", precision, "cpu")


@contextlib.contextmanager
def staged_through_the_cpu():
    """NCCL refuses two ranks on one card, and gloo sends only the CPU's tensors."""
    all_to_all, pass_on = dist.all_to_all_single, _transport.pass_on

    def staged_all_to_all(received, sent, *splits, **how):
        work = all_to_all(arrived := received.cpu(), sent.cpu(), *splits, **how)
        work.wait()
        received.copy_(arrived)
        return mock.Mock()

    def staged_pass_on(buffer, group, spare=None):
        arrive = pass_on(buffer.cpu(), group)
        return lambda: arrive().to(buffer.device)

    with (
        mock.patch.object(dist, "all_to_all_single", staged_all_to_all),
        mock.patch.object(_circuit, "pass_on", staged_pass_on),
    ):
        yield


def _on_a_shared_card(method, backend, precision, device):
    with staged_through_the_cpu():
        _on_kernels(method, backend, precision, device)


def _on_a_mask_gradient(device):
    """Only Triton has it, so on Hopper the two passes have different back ends."""
    q_len, k_len = lengths_for(torch.device(device))
    mask = uniform(device, q_len, k_len).bfloat16()
    how = {"sizes": (2, 4, 2), "through_lse": False, "wanted": ("q", "k", "v", "attn_mask")}
    with staged_through_the_cpu():
        check("ring", dense(device, q_len, k_len, attn_mask=mask, **how))


def _on_the_chosen_back_ends(device):
    """Where `cuda` has no backward, it runs the quantized blocks, and Triton the exact ones and the gradients."""
    for precision in "exact", "int8":
        with staged_through_the_cpu():
            check("ring", next(problems_for(torch.device(device), precision)), precision=precision)


@pytest.mark.gpu
def test_two_processes_on_one_card(two):
    for precision in filter(is_offered, ["exact", "int8", "int8_fp8", "fp8"]):
        for method in "ring", "ulysses":
            two(_on_a_shared_card, method, TRAINING_BACKEND, precision, "cuda")
    two(_on_a_mask_gradient, "cuda")
    two(_on_the_chosen_back_ends, "cuda")


def _on_one_rank(backend, device):
    from .sharding_cases import placed

    for method in "ring", "ulysses":
        _on_kernels(method, backend, "exact", device)
    problem = next(problems_for(torch.device(device), "exact"))
    runs = _runs.survey("ring", *problem.inputs, dist.group.WORLD, None, None, Arguments())
    assert runs == tuple([n] for n in lengths_for(torch.device(device)))

    given = problem.tensors | {name: placed(problem.tensors[name], "h", "bhtc").requires_grad_() for name in "qkv"}
    out = torch.ops.attn.flash(**given, backend=backend)
    out.backward(placed(problem.grad_out, "h", "bhtc"))
    gradients = {name: given[name].grad.full_tensor() for name in "qkv"}
    assert_solved(out.detach().full_tensor(), gradients, problem._replace(wanted=("q", "k", "v")))


@pytest.mark.parametrize(("group", "device"), [("gloo", "cpu"), pytest.param("nccl", "cuda", marks=pytest.mark.gpu)])
def test_a_world_of_one(tmp_path_factory, group, device):
    with Ranks(1, tmp_path_factory, group) as one:
        one(_on_one_rank, TRAINING_BACKEND if device == "cuda" else "torch", device)


def _on_compiled(method, backend, dynamic):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    attention = torch.compile(getattr(context_parallel, method), backend=backend, fullgraph=True, dynamic=dynamic)
    for length in (23, 31) if dynamic else (23,):
        problem = small(length, length, (2, 4, 2), is_causal=True, attn_mask=normal(4, 1, length))
        assert_solved(*solve(attention, problem, lopsided_runs), problem)
    assert graphs["unique_graphs"] == 1
    if not dynamic:
        with pytest.raises(ValueError, match=r"calls on ranks \[1\] differ"):
            attention(*own_part(problem).inputs, is_causal=dist.get_rank() == 1)


@pytest.mark.parametrize(
    ("method", "backend", "dynamic"),
    [
        ("ring", "aot_eager", True),
        ("ulysses", "inductor", False),
        on_gpu("ring", "inductor", False),  # only because a machine with a GPU has the time
        on_gpu("ulysses", "aot_eager", True),
    ],
)
def test_compiled_with_unequal_runs(two, method, backend, dynamic):
    two(_on_compiled, method, backend, dynamic)


def _on_checkpoint(method, compiled, runs):
    def attention(q, k, v, **options):
        return checkpoint(getattr(context_parallel, method), q, k, v, use_reentrant=False, runs_q=runs, **options)

    torch.compiler.reset()
    problem = small(is_causal=True)
    run = torch.compile(attention, backend="aot_eager", fullgraph=compiled == "whole") if compiled else attention
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
        assert_solved(*solve(run, problem), problem)
    assert all_gather.called == (runs is None)


@each_method
@pytest.mark.parametrize(("compiled", "runs"), [(None, None), ("whole", [9, 10]), ("in pieces", None)])
def test_under_a_checkpoint(two, method, compiled, runs):
    two(_on_checkpoint, method, compiled, runs)


def _on_the_manual():
    page, names = (Path(__file__).parents[1] / "docs/parallel.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    for function in "by_heads", "by_tokens":
        names[function]("cpu")


def test_the_manuals_functions(two):
    two(_on_the_manual)
