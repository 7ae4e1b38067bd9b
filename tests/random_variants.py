"""What a seed fixes: all that selects a compiled kernel. Its draws change only what a kernel learns as it runs."""

import random
from typing import NamedTuple

from torch_attn_ops.meta.call import PRECISIONS

from .cache_oracle import E4M3
from .random_cases import DTYPES, MASKS

# Seeds take these in turn, so any run of as many seeds has every op.
OPS = [*["forward", "backward", "kvcache"] * 5, *["forward", "backward", "staged"] * 2, *["forward"] * 2]
OPS += ["merge", "rotary"]
PRECISIONS_OF = {
    "forward": PRECISIONS,
    "backward": ("exact", "fp8", "exact", "exact", "int8_fp8", "fp8", "exact", "int8"),
    "staged": ("int8_fp8", "int8"),
    "merge": PRECISIONS,
}
DIMS = [(64, 64), (128, 128)] * 3 + [(32, 32), (80, 80), (96, 96), (160, 160), (256, 256), (256, 256)]
DIMS += [(192, 128), (64, 256), (128, 48), (72, 72), (40, 136), (200, 200)]
DIMS_OFF_CUDA = [(33, 45), (100, 100), (320, 64)]
LATENT_DIMS = [(64, 256), (576, 512), (64, 512)]

# Each feature is in one of so many variants of its op, or if negative in all but one.
SCORES = {"softcap": 5, "alibi": 5, "sinks": 4, "unpositive_scale": 8}
ATTENTION = SCORES | {"left": 3, "dropout": 5, "seqused_q": 4, "seqused_k": 3, "shared_kv": 6, "fp32_mask": 3}
TURNING = {"interleaved": 2, "partly_turned": 2}
CACHE = {"paged": -3, "batch_idx": 3, "leftpad": 3, "packed_q": 2, "append": -4, "packed_new": 2, "many_rows": 2}
CACHE |= {"rotary": 2, "rotary_seqlens": 2, "unaligned_caches": 10}
FREQUENCIES = {
    "forward": ATTENTION | {"lse": -3},
    "backward": ATTENTION | {"lse": -3, "deterministic": 3, "mask_gradient": -4, "shared_gradient": 4},
    "staged": ATTENTION | TURNING | {"plain_q": 3, "rotary": 2},
    "merge": {"softcap": 4, "sinks": 2, "seqused_q": 2, "seqused_k": 1},
    "kvcache": SCORES | TURNING | CACHE,
    "rotary": TURNING | {"packed": 2, "offsets": -4, "fp32_tables": 2},
}
# Features that mean something only beside one of some others.
NEEDS = {"packed_new": {"append"}, "rotary_seqlens": {"rotary"}, "mask_gradient": {"bias", "key_bias"}}
NEEDS |= {name: {"rotary"} for name in TURNING}
NEEDS |= {"fp32_mask": {"bias", "key_bias"}, "odd_mask": set(MASKS), "e4m3_new": {"append"}}
NEEDS |= {name: {"bias", "bool_mask"} for name in ("transposed_mask", "column_mask")}


class Variant(NamedTuple):
    seed: int
    op: str
    precision: str
    dtype_name: str
    dim: int
    value_dim: int
    features: tuple

    def __str__(self):
        words = self.seed, self.op, self.precision, self.dtype_name, f"D{self.dim}_{self.value_dim}"
        return "-".join([*map(str, words), "+".join(self.features) or "plain"])

    def has(self, *features):
        """Any of them."""
        return any(name in self.features for name in features)

    @property
    def dtype(self):
        return DTYPES[self.dtype_name]

    @property
    def input_dtype(self):
        return E4M3 if self.has("e4m3") else self.dtype

    @property
    def odd(self):
        """Triton compiles for whether 16 divides each stride. If it does not divide a row, odd sizes settle that."""
        return bool(self.dim % 16 or self.value_dim % 16)

    @property
    def rotary_dim(self):
        return self.dim // (32 if self.has("partly_turned") else 16) * 16


def variant_of(seed):
    rounds, place = divmod(seed, len(OPS))
    op = OPS[place]
    turn = rounds * OPS.count(op) + OPS[:place].count(op)  # how many earlier seeds have this op

    def deal(name, *deck):
        """From a deck that is shuffled anew when it runs out. Independent draws would leave some choices out."""
        shuffles, at = divmod(turn, len(deck))
        return random.Random(f"{op} {name} {shuffles}").sample(deck, len(deck))[at]

    precision, dims = deal("precision", *PRECISIONS_OF.get(op, ["exact"])), deal("dims", *DIMS)
    dtype = deal("dtype", "fp16", "bf16")
    features = [name for name, n in FREQUENCIES[op].items() if (deal(name, *range(abs(n))) == 0) == (n > 0)]
    if op == "kvcache":
        features += deal("fp8", [], [], [], [], [], ["e4m3_cache"], *(["e4m3_cache", x] for x in ("e4m3_new", "e4m3")))
        if turn % 6 == 4:
            dims = LATENT_DIMS[turn // 6 % len(LATENT_DIMS)]
            features += ["qv"] * (dims[0] == 64)
        elif "e4m3_cache" in features:
            dims = [dim + dim % 16 for dim in dims]
    elif op == "merge":
        features += deal("form", [], ["packed"])
    elif op != "rotary":
        features += deal("form", [], [], *[["packed"]] * 3 * (op != "staged"), *([name] for name in MASKS))
        # A column's gradient shows the rounding of `out` whole, and the size of its terms does not allow for that.
        column = ["column_mask"] * ("mask_gradient" not in features)
        features += deal("mask", [], [], ["odd_mask"], ["odd_mask"], ["transposed_mask"], column)
        features += ["e4m3"] * (op == "forward" and precision == "fp8" and turn // len(PRECISIONS) % 3 == 1)
    if "e4m3" in features:
        dtype = "bf16"
    elif turn % 13 == 6 and "e4m3_cache" not in features:
        dtype = "fp32"
    elif turn % 25 == 20 and op != "kvcache":
        dims = DIMS_OFF_CUDA[seed % len(DIMS_OFF_CUDA)]
    present = {op, *features}
    return Variant(seed, op, precision, dtype, *dims, tuple(x for x in features if NEEDS.get(x, present) & present))
