"""Modules that between them call every op, with their inputs and the checks of their results.

data/exported/ holds a program of each, which takes that module's `inputs` and is held to its `check`. So a module's
calls and inputs never change: a new op or argument gets a new module.
"""

import copy
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

import torch_attn_ops as attn
from torch_attn_ops.ops.probabilities import with_probabilities

from . import cache_cases, cache_oracle, gradient_cases, gradient_oracle
from .cases import assert_right, next_kept, random_packed, random_qkv, uniform


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int


EXAMPLE, LARGER, ONES = Sizes(3, 8, 40), Sizes(5, 19, 300), Sizes(1, 1, 1)
HEADS = {"heads": 4, "kv_heads": 2}


def qkv(device, sizes):
    return random_qkv(device, sizes.queries, sizes.keys, batch=sizes.batch, **HEADS)


class Program(torch.nn.Module):
    """Takes the dict that `inputs(device, sizes)` makes. `check(results, x, before)` also gets a copy of it."""

    def exported(self, device, strict=False):
        """Every size that follows from `Sizes` is a Dim with no bounds, so a guard on one fails the export."""
        dims = {}

        def dynamic(*tensors):
            pairs = enumerate(zip(*(x.shape for x in tensors), strict=True))
            return {at: dims.setdefault((a, b), Dim(f"size_{a}_{b}")) for at, (a, b) in pairs if a != b}

        example = self.inputs(device, EXAMPLE)
        shapes = tree_map(dynamic, example, self.inputs(device, LARGER))
        return torch.export.export(self.traceable(example), (example,), dynamic_shapes=(shapes,), strict=strict)

    def traceable(self, example):
        return self

    def assert_runs(self, function, device):
        """At other sizes than the example's."""
        for sizes in LARGER, ONES:
            x = self.inputs(device, sizes)
            before = copy.deepcopy(x)
            torch.manual_seed(0)
            self.check(function(x), x, before)


class Calls(Program):
    """`calls(x)` gives, by name: a function, its q, k and v, its options, and the precision that it must reach."""

    def forward(self, x):
        return {name: call(*inputs, **options) for name, (call, inputs, options, _) in self.calls(x).items()}

    def check(self, results, x, before):
        torch.manual_seed(0)
        for name, (_, inputs, options, precision) in self.calls(before).items():
            kept = next_kept(*inputs[:2], **options)
            if kept is not None:
                torch.randint(2**62, (1,), device=kept.device)
            out, lse = (results[name], None) if isinstance(results[name], torch.Tensor) else results[name]
            assert_right(out, lse, *inputs, kept=kept, **options | {"precision": precision})
            if name == "out":
                assert torch.equal(x["out"], out), "out was not written"


def by_parts(q, k, v):
    halves = (x.unflatten(2, (2, -1)).unbind(2) for x in (k, v))
    return attn.merge(*zip(*(attn.flash_with_lse(q, *half) for half in zip(*halves, strict=True)), strict=True))


def staged(q, k, v, out=None, **options):
    if out is None:
        return attn.sage_staged(attn.quantize_q(q), attn.quantize_k(k), attn.quantize_v(v), **options)
    return attn.sage_staged_out(q, attn.quantize_k(k), v, out, **options)


class Attention(Calls):
    def inputs(self, device, sizes):
        dense, lengths = qkv(device, sizes), ([n] * sizes.batch for n in sizes[1:])
        packed, bounds = random_packed(device, *lengths, 64, trailing=1, **HEADS)
        slopes, sinks = uniform(device, 2, 4)
        terms = {"alibi_slopes": slopes / 32, "sinks": sinks * 4}
        terms |= {"attn_mask": uniform(device, sizes.batch, 1, sizes.queries, sizes.keys)}
        for side, most in zip("qk", sizes[1:], strict=True):
            terms[f"seqused_{side}"] = (most - torch.arange(sizes.batch, device=device)).int()
        scales = uniform(device, 3, sizes.batch, 2) + 0.25
        return {
            "dense": dense,
            "packed": packed,
            "bounds": bounds,
            "terms": terms,
            "e4m3": [x.to(torch.float8_e4m3fn) for x in dense],
            "descales": {f"{name}_descale": x.clone() for name, x in zip("qkv", scales, strict=True)},
            "out": torch.zeros_like(dense[0]),
        }

    def calls(self, x):
        dense = x["dense"]
        every = {"scale": 0.07, "align": "top_left", "window_size": (5, 70), "softcap": 5.0, **x["terms"]}
        every |= {"tensor_layout": "NHD", "deterministic": True, "backend": "torch"}
        return {
            "causal": (attn.flash, dense, {"is_causal": True}, "exact"),
            "every_option": (attn.flash_with_lse, [t.transpose(1, 2) for t in dense], every, "exact"),
            "packed": (attn.sage, x["packed"], x["bounds"], "exact"),
            "window": (attn.sage_with_lse, dense, {"window_size": (dense[0].shape[2], 1), "precision": "int8"}, "int8"),
            "out": (partial(attn.sage_out, out=x["out"]), dense, {"precision": "int8_fp8"}, "int8_fp8"),
            "fp8": (attn.fp8, dense, {}, "fp8"),
            "e4m3": (attn.fp8_with_lse, x["e4m3"], x["descales"], "fp8"),
            "merged": (by_parts, [dense[0], torch.cat(dense[1:], 2), torch.cat(dense[:0:-1], 2)], {}, "exact"),
        }


class Staged(Calls):
    def inputs(self, device, sizes):
        dense = qkv(device, sizes)
        return {"dense": dense, "out": torch.zeros_like(dense[0])}

    def calls(self, x):
        return {
            "forms": (staged, x["dense"], {"is_causal": True}, "int8_fp8"),
            "out": (partial(staged, out=x["out"]), x["dense"], {"scale": 0.1}, "int8"),
        }


class Dropout(Calls):
    def inputs(self, device, sizes):
        return {"dense": qkv(device, sizes)}

    def calls(self, x):
        options = {"dropout_p": 0.25, "backend": "torch"}
        return {"plain": (attn.flash, x["dense"], options, "exact"), "forms": (staged, x["dense"], options, "int8_fp8")}


class Probabilities(Program):
    """Its signs show the mask, so it can be checked with a seed from any generator."""

    inputs = Dropout.inputs

    def forward(self, x):
        return with_probabilities(x["dense"], None, precision="exact", dropout_p=0.25, backend="torch")

    def check(self, results, x, before):
        (out, lse, probs), (q, k, _) = results, before["dense"]
        assert_right(out, lse, *before["dense"], "exact", kept=probs > 0, dropout_p=0.25)
        scores = q.double() @ k.double().repeat_interleave(2, 1).mT / 8
        torch.testing.assert_close(probs.abs(), scores.softmax(-1).to(probs.dtype))
        assert probs.numel() < 1000 or 0.2 < (probs < 0).double().mean() < 0.3


class Cache(Program):
    FLAT = (("is_causal", True),)
    PAGED = ("tensor_layout", "NHD"), ("window_size", (40, 1)), ("softcap", 5.0), ("scale", -0.2), ("num_splits", 3)

    def inputs(self, device, sizes):
        batch, queries, keys = sizes
        cached, counts = [keys - 1 - b for b in range(batch)], [queries] * batch
        every = {"page_size": 16, "batch_idx": True, "leftpad": [*range(batch)], "alibi": True, "sinks": True}
        every |= {"rotary_dim": 32, "rotary_seqlens": [3] * batch, **cache_cases.FP8}
        cases = {
            "flat": cache_cases.case(device, cached, queries, queries),
            "paged": cache_cases.case(device, cached, counts, counts, **every, **dict(self.PAGED)),
        }
        x = {name: {key: t for key, t in case.items() if torch.is_tensor(t)} for name, case in cases.items()}
        tables = cache_cases.rotary_tables(device, queries + batch, 32)
        return x | {"turn": [qkv(device, sizes)[0], *tables], "offsets": torch.arange(batch, device=device)}

    def forward(self, x):
        return (
            attn.kvcache(**x["flat"], **dict(self.FLAT)),
            attn.kvcache_with_lse(**x["paged"], **dict(self.PAGED)),
            attn.rotary(*x["turn"], offsets=x["offsets"], interleaved=True),
        )

    def check(self, results, x, before):
        flat, paged, turned = results
        for name, found, options in ("flat", (flat, None), self.FLAT), ("paged", paged, self.PAGED):
            cache_cases.assert_appended(x[name] | dict(options), before[name] | dict(options))
            cache_cases.assert_attended(*found, x[name] | dict(options))
        cache_cases.assert_rounded(turned, cache_oracle.rotary(*x["turn"], offsets=x["offsets"], interleaved=True))


class Pool(Program):
    """The caches interleave in one input, which does not start its storage."""

    def inputs(self, device, sizes):
        case = cache_cases.case(device, [sizes.keys] * sizes.batch, sizes.queries, sizes.queries)
        layer = torch.stack([case.pop("k_cache"), case.pop("v_cache")], 1)
        return case | {"pool": torch.stack([layer, layer])[1]}

    def split(self, x):
        caches = dict(zip(("k_cache", "v_cache"), x["pool"].unbind(1), strict=True))
        return caches | {name: tensor for name, tensor in x.items() if name != "pool"}

    def forward(self, x):
        return attn.kvcache(**self.split(x))

    def check(self, results, x, before):
        cache_cases.assert_appended(self.split(x), self.split(before))
        cache_cases.assert_attended(results, None, self.split(x))


class Joint(Program):
    """A graph that holds its own backward, as a compiler makes it for training."""

    def traceable(self, example):
        return make_fx(self, tracing_mode="fake")(example)


class Training(Joint):
    def inputs(self, device, sizes):
        problem = gradient_cases.pose(qkv(device, sizes))
        terms = {"sinks": uniform(device, 4), "attn_mask": uniform(device, sizes.queries, sizes.keys)}
        tables = cache_cases.rotary_tables(device, sizes.queries, 32)
        return {"dense": problem.inputs, "grads": [problem.grad_out, problem.grad_lse], "tables": tables, **terms}

    def problems(self, x):
        options = {"is_causal": True, "sinks": x["sinks"]}, {"attn_mask": x["attn_mask"]}
        return [gradient_oracle.Problem(x["dense"], o, *x["grads"], (*"qkv", [*o][-1])) for o in options]

    def turned_back(self, rotary, x):
        q = x["dense"][0].detach().requires_grad_()
        turned = rotary(q, *x["tables"])
        return torch.autograd.grad(turned, q, x["grads"][0].to(turned.dtype))[0]

    def forward(self, x):
        causal, biased = self.problems(x)
        options, wanted = biased.options | {"precision": "exact", "backend": "torch"}, [True] * 4 + [False]
        results = torch.ops.attn._forward(*x["dense"], True, **options)
        older = torch.ops.attn._backward(*x["dense"], *results, *x["grads"], wanted, **options)
        gradients = gradient_oracle.differentiate(attn.flash_with_lse, causal)
        return gradients, dict(zip(biased.wanted, older, strict=False)), self.turned_back(attn.rotary, x)

    def check(self, results, x, before):
        for gradients, problem in zip(results, self.problems(before), strict=False):
            gradient_cases.assert_right_gradients(gradients, problem)
        torch.testing.assert_close(results[2], self.turned_back(cache_oracle.rotary, before))


class NoGradient(Joint):
    def inputs(self, device, sizes):
        return {"k": qkv(device, sizes)[1]}

    def forward(self, x):
        k = x["k"].detach().requires_grad_()
        mean = attn.quantize_k(k)[2]
        return torch.autograd.grad(mean, k, mean)

    def assert_runs(self, function, device):
        with pytest.raises(NotImplementedError, match="quantize_k is for inference"):
            function(self.inputs(device, LARGER))


INFERENCE = {"attention": Attention, "staged": Staged, "probabilities": Probabilities, "cache": Cache, "pool": Pool}
PROGRAMS = INFERENCE | {"dropout": Dropout, "training": Training, "no_gradient": NoGradient}


def runnable(names):
    """As parameters, with those that multiply in FP8 marked."""
    marks = dict.fromkeys(("attention", "staged", "dropout"), pytest.mark.needs_fp8)
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]
