"""The gradients of `oracle.attention`, and the size of the terms that add up to each of their elements."""

from typing import NamedTuple

import torch

from . import oracle


class Problem(NamedTuple):
    """A call, and the gradients that come back to it."""

    inputs: list  # q, k, v
    options: dict
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None
    wanted: tuple  # of "q", "k", "v", "attn_mask" and "sinks"

    @property
    def tensors(self):
        return dict(zip("qkv", self.inputs, strict=True)) | self.options

    def heads_first(self, x):
        """A view as (B, H, S, D) of what is laid out like q, k or v."""
        if "cu_seqlens_q" in self.options:
            return x[None].transpose(1, 2)
        return x.transpose(1, 2) if self.options.get("tensor_layout") == "NHD" else x


def differentiate(attention, problem, leaf=torch.Tensor.detach, **how):
    """The wanted gradients by name. `attention` returns (out, lse)."""
    leaves = {name: leaf(problem.tensors[name]).requires_grad_() for name in problem.wanted}
    results = zip(attention(**problem.tensors | leaves, **how), (problem.grad_out, problem.grad_lse), strict=True)
    outputs, incoming = zip(*((x, g.to(x.dtype)) for x, g in results if g is not None and x.requires_grad), strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), incoming, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def gradients(problem, kept, dtype=torch.float64):
    """What naive attention gives in `dtype`."""
    return differentiate(oracle.attention, problem, lambda x: x.detach().to(dtype), kept=kept, dtype=dtype)


def term_sizes(problem, kept):
    """For each element of each gradient, the root of the sum of its terms' squares.

    Rounding errors go by this, and not by the sum, whose terms may cancel. In dS = P * (dO @ V.T - delta) the two sides
    count as terms, and so do the products that make them: a kernel takes delta from an `out` that has been rounded, so
    they do not cancel exactly even in a row with one key. On normal inputs a gradient is as large as its terms' size.
    """
    q, k, v, grad_out = (x.detach().double() for x in (*problem.inputs, problem.grad_out))
    undropped = problem.options | {"dropout_p": 0.0}
    boost = (1 - problem.options.get("dropout_p", 0.0)) ** -2
    scale = problem.options.get("scale", q.shape[-1] ** -0.5)
    with torch.no_grad():
        out, lse = oracle.attention(q, k, v, kept=kept, **problem.options)
        mean_key = oracle.attention(q, k, k, **undropped)[0]

    # An entry of dS has terms of the squared size P² * (by_query * by_key + of_delta).
    by_query, by_key = boost * grad_out.square().sum(-1, keepdim=True), v.square().mean(-1, keepdim=True)
    of_out = (grad_out * out).square().sum(-1, keepdim=True)
    of_delta = of_out + (grad_out * out).sum(-1, keepdim=True).square()
    if problem.grad_lse is not None:
        problem.heads_first(of_delta).add_(problem.grad_lse[..., None].double().square())

    of_keys = torch.cat([by_key * k**2, k**2, v**2], -1).requires_grad_()
    of_queries = torch.cat([by_query * q**2, of_delta * q**2, boost * grad_out**2], -1)
    over_keys = oracle.attention(q, k, of_keys, power=2, **undropped)[0]
    (over_queries,) = torch.autograd.grad(over_keys, of_keys, of_queries)
    widths = q.shape[-1], q.shape[-1], v.shape[-1]
    for_q, for_k = over_keys.detach().split(widths, -1), over_queries.split(widths, -1)
    squares = {
        # The rounding of `out` is the same for all of a row's keys, so what it does to dQ does not average out.
        "q": scale**2 * (by_query * for_q[0] + of_delta * for_q[1] + of_out * mean_key**2),
        "k": scale**2 * (by_key * for_k[0] + for_k[1]),
        "v": for_k[2],
    }

    by_query, by_key, of_delta = map(problem.heads_first, (by_query, by_key, of_delta))
    if "sinks" in problem.wanted:
        share = (problem.options["sinks"][:, None] - lse).exp().nan_to_num(0)
        squares["sinks"] = (share**2 * of_delta[..., 0]).sum((0, 2))
    if "attn_mask" in problem.wanted:
        q, k = problem.heads_first(q), problem.heads_first(k)
        identity = torch.eye(k.shape[2], device=k.device).expand(*k.shape[:2], -1, -1)
        p = oracle.attention(q, k, identity, **undropped | {"tensor_layout": "HND"})[0]
        by_key = by_key.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
        squares["attn_mask"] = (p**2 * (by_query * by_key + of_delta)).sum_to_size(problem.options["attn_mask"].shape)
    return {name: squares[name].sqrt() for name in problem.wanted}
