"""Makes real calls of the kinds that a `build` selects, and tells which cache entries they look up.

`python -m tests.lookups gpu|ARCH SELECTION...` prints a JSON list of them for each selection. It takes a process of its
own, because a process looks each kernel up only once. An ARCH, such as 89, runs as that card on CPU tensors, with a
driver that does nothing; `gpu` fails if a call compiles.
"""

import ctypes
import functools
import importlib
import itertools
import json
import sys
from unittest import mock

import torch

import torch_attn_ops as attn
from torch_attn_ops.backends.cuda import arguments, experiments, variants
from torch_attn_ops.jit import cache, driver, nvrtc
from torch_attn_ops.meta.device import SHARED_MEMORY, Capabilities

E4M3 = torch.float8_e4m3fn
CACHE_ONLY = {"fp8_cache", "qv"}


class IdleDriver:
    """The bindings' types, with functions that succeed and do nothing."""

    def __init__(self):
        self.bindings = importlib.import_module("cuda.bindings.driver")
        self.memory = ctypes.create_string_buffer(128)

    def getPtr(self):  # of any handle
        return ctypes.addressof(self.memory)

    def cuOccupancyMaxActiveClusters(self, *_):
        return 0, 16

    def __getattr__(self, name):
        is_function = name.startswith("cu") and name[2].isupper()
        return (lambda *_: (0, self)) if is_function else getattr(self.bindings, name)


def pretend_to_be(arch):
    card = Capabilities(torch.device("cpu"), "a card", arch, 132, SHARED_MEMORY[arch], 50 << 20, None, None)
    importlib.import_module("torch_attn_ops.dispatch.choice").probe = lambda device: card
    driver.binding = lambda name: IdleDriver()
    arguments.current_stream = lambda device: 0
    with mock.patch("torch.cuda.Stream"), mock.patch("torch.cuda.stream"):
        experiments.run(card)
    return card


def zeros(*shape, dtype):
    return torch.zeros(shape, dtype=dtype)


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


def terms(options):
    given = {"softcap": {"softcap": 9.0}, "alibi": {"alibi_slopes": torch.ones(4)}, "dropout": {"dropout_p": 0.1}}
    return {"backend": "cuda"} | {key: value for name in options for key, value in given.get(name, {}).items()}


def dense_calls(dtype, dims, options):
    """At lengths that give a mask's rows each alignment."""
    out_dtype = torch.bfloat16 if dtype == E4M3 else dtype
    masks = [name for name in options if name.endswith(("mask", "bias"))]
    for keys in (16, 18, 19) if masks else (16,):
        q, k, v = (zeros(2, *shape, dtype=dtype) for shape in ((4, 5, dims[0]), (2, keys, dims[0]), (2, keys, dims[1])))
        given = terms(options)
        for name in masks:
            kind = torch.bool if "mask" in name else torch.float32 if "fp32" in name else out_dtype
            given["attn_mask"] = zeros(2, 1, 1 if "key" in name else 5, keys, dtype=kind)
        if "packed" in options:
            q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
            given |= {"cu_seqlens_q": indices(0, 3, 10), "cu_seqlens_k": indices(0, 9, 2 * keys)}
        yield q, k, v, given


def attend(name, precision, q, k, v, given):
    op = attn.fp8 if precision == "fp8" else functools.partial(attn.sage, precision=precision)
    if name == "forward" and (q.dtype != E4M3 or precision == "fp8"):
        op(q, k, v, **given)
    if name == "backward" and q.dtype != E4M3:
        op(q.detach().requires_grad_(), k, v, **given).sum().backward()
    if name == "saving" and q.dtype != E4M3:  # the half of training that is left where Triton has the backward
        seed = {"seed": torch.zeros(1, dtype=torch.int64)} if "dropout_p" in given else {}
        torch.ops.attn._forward_with_remainder(q, k, v, precision, **given, **seed)
    if name == "staged" and q.dtype != E4M3 and precision.startswith("int8") and q.ndim == 4:
        mask = given.get("attn_mask")
        hiding = {"attn_mask": mask} if mask is not None and mask.shape[2] == 1 else {}
        values = attn.quantize_v(v, **hiding) if precision == "int8_fp8" else v
        for eps, interleaved in itertools.product((None, 1e-6), (None, False, True)):
            queries = attn.quantize_q(q, norm_eps=eps, **rotary(q, interleaved))
            keys = attn.quantize_k(k, norm_eps=eps, **rotary(k, interleaved), **hiding)
        for query in q, queries:
            attn.sage_staged(query, keys, values, **given)


def rotary(x, interleaved):
    table = torch.ones(x.shape[2], 16)
    return {} if interleaved is None else {"cos": table, "sin": table, "interleaved": interleaved}


def decode(dtype, dims, options):
    out_dtype, cache_dtype = torch.bfloat16 if dtype == E4M3 else dtype, E4M3 if "fp8_cache" in options else dtype
    caches, given = [zeros(1, 2, 128, dim, dtype=cache_dtype) for dim in dims], terms(options)
    for queries in 1, 12, 30, 100:
        q, qv = (zeros(1, 4, queries, dim, dtype=dtype) for dim in dims)
        if "packed" in options:
            q, qv, given["cu_seqlens_q"] = q[0].transpose(0, 1), qv[0].transpose(0, 1), indices(0, queries)
        given |= {"qv": qv} if "qv" in options else {}
        attn.kvcache(q, *caches, indices(9), **given)
    tables = [None, *(torch.ones(128, 16, dtype=kind) for kind in (out_dtype, torch.float32))]
    for new, table, interleaved in itertools.product((out_dtype, cache_dtype), tables, (False, True)):
        k, v = (zeros(1, 2, 1, dim, dtype=new) for dim in dims)
        turning = {"rotary_cos": table, "rotary_sin": table, "rotary_interleaved": interleaved}
        attn.kvcache(q, *caches, indices(9), k=k, v=v, **turning, **given)


def make_calls(card, dtypes, head_sizes, precisions, passes, options):
    precisions = [name for name in precisions if card.fp8 or "fp8" not in name]
    passes = ["saving" if name == "backward" and card.arch != 90 else name for name in passes]
    for dtype, size, word, name in itertools.product(dtypes, head_sizes, options, passes):
        dtype, dims, used = getattr(torch, dtype), [int(dim) for dim in (size.split("/") * 2)[:2]], {*word.split("+")}
        if name == "decode" and not any(option.endswith(("mask", "bias", "dropout")) for option in used):
            decode(dtype, dims, used)
        elif name != "decode" and not used & CACHE_ONLY and max(dims) <= 256:
            for precision, call in itertools.product(precisions, dense_calls(dtype, dims, used)):
                attend(name, precision, *call)


def main(mode, *selections):
    names, cubin = set(), cache.cubin if mode == "gpu" else lambda program: b""
    cache.cubin = lambda program: names.add(cache.entry_name(program)) or cubin(program)
    nvrtc.compile_program = lambda program: sys.exit(f"a call compiled {program.source}")
    for selection in selections:
        names.clear()
        variants._cubin.cache_clear()
        card = attn.probe() if mode == "gpu" else pretend_to_be(int(mode))
        with torch.device("cuda" if mode == "gpu" else "cpu"):
            make_calls(card, **json.loads(selection))
        print(json.dumps(sorted(names)))


if __name__ == "__main__":
    main(*sys.argv[1:])
