"""Draws valid calls of the public ops, for `bad_ways` to spoil.

Batches and numbers of KV heads are 2 or 3, so no size broadcasts by chance and no number of heads divides by chance.
"""

import random

import torch

import torch_attn_ops

from .conftest import HAS_FP8
from .ops_helpers import bounds

E4M3 = torch.float8_e4m3fn
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
CAPACITY, POSITIONS = 16, 24


class Draw:
    """One valid call. `free` has the dimensions of each argument that some other size might suit too.

    Calls for kernels keep to one dtype and head size, and to the options that cost no compile.
    """

    def __init__(self, op, seed, device, backend):
        self.op, self.device, self.rng = op, device, random.Random(f"{op} {seed}")
        self.generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        self.varied = backend == "torch"
        # By turns and not by chance, so that six seeds in a row have every combination.
        self.packed, self.in_fp8 = seed % 2 == 1 and "staged" not in op and "quantize" not in op, seed % 3 == 0
        self.batch, self.kv_heads = self.vary(2, 3), self.vary(2, 3)
        self.heads = self.kv_heads * self.vary(2, 1)
        self.dim, self.value_dim = self.vary(64, 8, 20), self.vary(64, 8, 5)
        self.dtype, self.layout = self.vary(torch.bfloat16, *FLOATS), self.rng.choice(["HND", "NHD"])
        self.arguments = {"tensor_layout": self.layout} | ({} if op == "merge" else {"backend": backend})
        self.free = {}
        next(draw for prefix, draw in _FAMILIES.items() if op.startswith(prefix))(self)

    def vary(self, usual, *others):
        return self.rng.choice([usual, *others]) if self.varied else usual

    def maybe(self, compiles=False, **arguments):
        """Give the call all of these or none."""
        if (self.varied or not compiles) and self.rng.random() < 0.75:
            self.arguments |= arguments

    def floats(self, *shape, dtype=torch.float32):
        return torch.rand(shape, generator=self.generator).add_(0.5).to(dtype).to(self.device)

    def integers(self, values):
        return torch.tensor(values, device=self.device, dtype=self.rng.choice([torch.int32, torch.int64]))

    def bounds(self, length):
        return bounds([length] * self.batch, self.device, self.rng.choice([torch.int32, torch.int64]))

    def rows(self, heads, tokens, dim, dtype=None, packed=False, batch=None):
        """A tensor laid out like q, with so many tokens a sequence."""
        batch = batch or self.batch
        dense = (batch, heads, tokens) if self.layout == "HND" else (batch, tokens, heads)
        return self.floats(*((batch * tokens, heads) if packed else dense), dim, dtype=dtype or self.dtype)

    def tokens_at(self, packed):
        return 0 if packed else 2 if self.layout == "HND" else 1

    def mask(self, *shape):
        shape = [self.rng.choice([1, size]) for size in shape][self.rng.randrange(4) :]
        return self.floats(*shape) > 0.7 if self.rng.random() < 0.5 else self.floats(*shape)

    def descales(self):
        for name in "q_descale", "k_descale", "v_descale":
            self.arguments[name] = self.floats(self.batch, self.kv_heads)


def _scores(call):
    call.maybe(is_causal=True)
    call.maybe(scale=call.rng.choice([0.3, 0.0, -0.2]))
    call.maybe(window_size=call.rng.choice([(3, 1), (-1, 2), (2**62, 2**63 - 1)]))
    call.maybe(sinks=call.floats(call.heads))
    call.maybe(compiles=True, softcap=5.0)
    call.maybe(compiles=True, alibi_slopes=call.floats(*call.rng.choice([(), (call.batch,)]), call.heads))


def _attention(call):
    q_len, k_len, packed = 5, 7, call.packed
    dtype = E4M3 if call.op.startswith("fp8") and call.in_fp8 else call.dtype
    call.arguments |= {
        "q": call.rows(call.heads, q_len, call.dim, dtype, packed),
        "k": call.rows(call.kv_heads, k_len, call.dim, dtype, packed),
        "v": call.rows(call.kv_heads, k_len, call.value_dim, dtype, packed),
    }
    call.free = {"q": [call.tokens_at(packed)], "v": [-1]}
    if dtype == E4M3:
        call.descales()
    if call.op.endswith("_out"):
        call.arguments["out"] = call.rows(call.heads, q_len, call.value_dim, dtype, packed)
        call.free = {"q": [0]} if packed else {}
    if call.op in ("sage", "sage_with_lse", "sage_out"):
        call.arguments["precision"] = call.vary("int8", "auto", "exact", *["int8_fp8"] * HAS_FP8)
    if packed:
        call.arguments |= {"cu_seqlens_q": call.bounds(q_len), "cu_seqlens_k": call.bounds(k_len)}
    else:
        call.maybe(compiles=True, attn_mask=call.mask(call.batch, call.heads, q_len, k_len))
    _scores(call)
    call.maybe(compiles=True, dropout_p=0.25)
    call.maybe(align="top_left", deterministic=True)
    call.maybe(seqused_q=call.integers([q_len - 1] * call.batch))
    call.maybe(seqused_k=call.integers([k_len] * call.batch))


def _staged(call):
    _attention(call)
    for name in "qkv":
        x = call.arguments[name]
        is_form = name == "k" or (call.vary(False, True) and (name == "q" or HAS_FP8))
        quantize = getattr(torch_attn_ops, f"quantize_{name}")
        call.arguments[name] = quantize(x, tensor_layout=call.layout, backend="torch") if is_form else [x]
        if is_form:
            call.free[name] = [2] if name == "q" and "out" not in call.arguments else []


def _quantize(call):
    role, tokens = call.op[-1], 7
    call.arguments[role] = call.rows(call.heads, tokens, call.dim)
    call.free = {role: range(4)}
    if role != "v":
        weight = call.floats(*call.rng.choice([(), (call.heads,)]), call.dim)
        call.maybe(compiles=True, norm_eps=1e-6, norm_weight=weight)
        shape = (*call.rng.choice([(), (1,), (call.batch,)]), tokens, call.dim // 2)
        call.maybe(compiles=True, cos=call.floats(*shape), sin=call.floats(*shape), interleaved=call.in_fp8)
    if role == "k":
        call.maybe(mean=call.floats(call.rng.choice([1, call.batch]), call.heads, call.dim))
    if role != "q":
        call.maybe(compiles=True, attn_mask=call.mask(call.batch, call.heads, 1, tokens))
        call.maybe(seqused_k=call.integers([tokens - 1] * call.batch))


def _cache(call):
    rng, batch, q_len, new = call.rng, call.batch, 3, 3
    packs_new = call.vary(call.packed, call.packed, not call.packed)
    if call.in_fp8:
        call.dtype = call.vary(torch.bfloat16, torch.float16, E4M3)
        call.descales()
    size = call.vary(4 if call.packed else CAPACITY, 1, 4, CAPACITY)
    pages, dtype = batch * CAPACITY // size, E4M3 if call.in_fp8 else call.dtype
    call.arguments |= {
        "q": call.rows(call.heads, q_len, call.dim, packed=call.packed),
        "k_cache": call.rows(call.kv_heads, size, call.dim, dtype, batch=pages),
        "v_cache": call.rows(call.kv_heads, size, call.value_dim, dtype, batch=pages),
        "cache_seqlens": call.integers([rng.randrange(2, 9) for _ in range(batch)]),
        "k": call.rows(call.kv_heads, new, call.dim, packed=packs_new),
        "v": call.rows(call.kv_heads, new, call.value_dim, packed=packs_new),
    }
    call.free = {"q": [call.tokens_at(call.packed)], "page_table": [0, 1]}
    if size != CAPACITY:
        call.arguments["page_table"] = call.integers(rng.sample(range(pages), pages)).view(batch, -1)
    if call.packed:
        call.arguments["cu_seqlens_q"] = call.bounds(q_len)
    if packs_new:
        call.arguments["cu_seqlens_k_new"] = call.bounds(new)
    call.maybe(cache_batch_idx=call.integers(rng.sample(range(batch), batch)))
    call.maybe(cache_leftpad=call.integers([1] * batch))
    cos, sin = (call.floats(POSITIONS, call.dim // 2) for _ in range(2))
    call.maybe(compiles=True, rotary_cos=cos, rotary_sin=sin, rotary_seqlens=call.integers([4] * batch))
    call.maybe(compiles=True, qv=call.rows(call.heads, q_len, call.value_dim, packed=call.packed))
    call.maybe(num_splits=call.vary(0, 1, 3, 2**63 - 1))
    _scores(call)


def _rotary(call):
    cos, sin = (call.floats(POSITIONS, call.dim // 2) for _ in range(2))
    call.arguments |= {"x": call.rows(call.heads, 5, call.dim, packed=call.packed), "cos": cos, "sin": sin}
    call.free = {"x": range(4), "cu_seqlens": [0]}
    if call.packed:
        call.arguments["cu_seqlens"] = call.bounds(5)
    call.maybe(offsets=call.integers(call.rng.choice([2, [2], [2] * call.batch])))
    call.maybe(compiles=True, interleaved=True)


def _merge(call):
    parts = range(call.rng.choice([2, 3]))
    rows = (call.heads, call.batch * 5) if call.packed else (call.batch, call.heads, 5)
    call.arguments["outs"] = [call.rows(call.heads, 5, call.dim, packed=call.packed) for _ in parts]
    call.arguments["lses"] = [call.floats(*rows) for _ in parts]


# By how an op's name starts. The first that fits counts.
_FAMILIES = {
    "sage_staged": _staged,
    **dict.fromkeys(("flash", "fp8", "sage"), _attention),
    "quantize": _quantize,
    "kvcache": _cache,
    "rotary": _rotary,
    "merge": _merge,
}
