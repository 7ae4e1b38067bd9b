"""Divides a whole problem among the ranks, and holds what they give together to the oracle. These run on the ranks."""

import torch
import torch.distributed as dist

from torch_attn_ops.integrations import context_parallel

from . import gradient_oracle, oracle
from .cases import assert_right
from .gradient_cases import assert_right_gradients, dense, pose
from .ops_helpers import bounds, randn


def small(q_len=19, k_len=19, sizes=(2, 4, 2), **options):
    """A float64 problem whose V is narrower than its K."""
    return dense("cpu", q_len, k_len, 8, value_dim=6, sizes=sizes, dtype=torch.float64, through_lse=False, **options)


def small_packed(q_lens, k_lens, heads=(4, 2), **options):
    """It ends in rows of no sequence. Equal lengths share one tensor of bounds."""
    shapes = (sum(q_lens) + 2, heads[0], 8), (sum(k_lens) + 2, heads[1], 8), (sum(k_lens) + 2, heads[1], 6)
    cu_q = bounds(q_lens, "cpu")
    lengths = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_q if k_lens is q_lens else bounds(k_lens, "cpu")}
    return pose(randn(*shapes, device="cpu", dtype=torch.float64), through_lse=False, **lengths, **options)


def normal(*shape):
    return randn(shape, device="cpu", dtype=torch.float64, seed=7)[0]


def token_dim(problem):
    return 0 if "cu_seqlens_q" in problem.options else 1 if problem.options.get("tensor_layout") == "NHD" else 2


def even_runs(total, size):
    return [(total + at) // size for at in range(size)]


def lopsided_runs(total, size):
    """From three ranks up, one is empty."""
    return [total] if size == 1 else [total - total // 4, *[0] * (size > 2), *even_runs(total // 4, max(size - 2, 1))]


def route(precision):
    ops = {"exact": {"op": "flash"}, "fp8": {"op": "fp8"}}
    return ops.get(precision, {"precision": precision})


def own_part(problem, split=even_runs, group=None):
    """This rank's problem: its runs of q, k, v and the incoming gradient, with the whole sequence's options."""
    dim, rank, size = token_dim(problem), dist.get_rank(group), dist.get_world_size(group)
    *inputs, grad_out = (x.split(split(x.shape[dim], size), dim)[rank] for x in (*problem.inputs, problem.grad_out))
    return problem._replace(inputs=inputs, grad_out=grad_out)


def solve(attention, problem, split=even_runs, group=None, **how):
    """The whole output, and the whole gradients by name."""
    own = own_part(problem, split, group)
    leaves = {name: own.tensors[name].detach().requires_grad_() for name in own.wanted}
    out = attention(**own.tensors | leaves, group=group, **how)
    assert out.is_contiguous()
    assert out.shape == own.grad_out.shape
    found = torch.autograd.grad(out, list(leaves.values()), own.grad_out.to(out.dtype)) if leaves else ()
    by_rank = [None] * dist.get_world_size(group)
    dist.all_gather_object(by_rank, [x.detach().cpu() for x in (out, *found)], group=group)
    wholes = {
        name: (sum(parts) if name in ("sinks", "attn_mask") else torch.cat(parts, token_dim(problem))).to(out.device)
        for name, parts in zip(("out", *leaves), zip(*by_rank, strict=True), strict=True)
    }
    return wholes.pop("out"), wholes


def assert_solved(out, gradients, problem, precision="exact", kept=None):
    if problem.inputs[0].dtype == torch.float64:
        want = {"out": oracle.attention(**problem.tensors, kept=kept)[0]}
        want |= gradient_oracle.gradients(problem, kept) if gradients else {}
        torch.testing.assert_close({"out": out, **gradients}, want, atol=1e-9, rtol=1e-9)
        return
    assert_right(out, None, *problem.inputs, precision, **problem.options)
    if gradients:
        assert_right_gradients(gradients, problem, "fp8" if precision == "fp8" else "exact")


def check(method, problem, split=even_runs, group=None, precision="exact", **how):
    results = solve(getattr(context_parallel, method), problem, split, group, **route(precision), **how)
    if dist.get_rank(group) == 0:
        assert_solved(*results, problem, precision)


def assert_all_differ(kept, dropout_p):
    planes = kept.flatten(0, 1).flatten(1).double()
    assert abs(planes.mean() - (1 - dropout_p)) < 0.05
    assert (torch.corrcoef(planes) - torch.eye(len(planes))).abs().max() < 0.3
