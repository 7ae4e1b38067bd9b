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
DIMS = [(64, 64), (128, 128)] * 4 + [(32, 32), (80, 80), (96, 96), (192, 128), (256, 256), (64, 256), (128, 48)]
DIMS += [(72, 72), (40, 136), (200, 200), (160, 160)]
DIMS_OFF_CUDA = [(33, 45), (100, 100), (320, 64)]
LATENT_DIMS = [(64, 256), (64, 512), (576, 512)]

# The chance of each feature.
SCORES = {"softcap": 0.2, "alibi": 0.2, "sinks": 0.25, "unpositive_scale": 0.12}
ATTENTION = SCORES | {"left": 0.35, "dropout": 0.2, "seqused_q": 0.25, "seqused_k": 0.3, "shared_kv": 0.15}
TURNING = {"interleaved": 0.5, "partly_turned": 0.5}
CACHE = {"paged": 0.6, "batch_idx": 0.3, "leftpad": 0.3, "packed_q": 0.4, "append": 0.75, "packed_new": 0.4}
CACHE |= {"many_rows": 0.5, "rotary": 0.45, "rotary_seqlens": 0.4, "unaligned_caches": 0.1}
CHANCES = {
    "forward": ATTENTION | {"lse": 0.6},
    "backward": ATTENTION | {"lse": 0.6, "deterministic": 0.4, "mask_gradient": 0.7, "shared_gradient": 0.25},
    "staged": ATTENTION | TURNING | {"plain_q": 0.4, "rotary": 0.4},
    "merge": {name: ATTENTION[name] for name in ("softcap", "sinks", "seqused_q")} | {"seqused_k": 1},
    "kvcache": SCORES | TURNING | CACHE,
    "rotary": TURNING | {"packed": 0.5, "offsets": 0.7, "fp32_tables": 0.5},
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
    rng, (rounds, place) = random.Random(f"variant {seed}"), divmod(seed, len(OPS))
    op = OPS[place]
    turn = rounds * OPS.count(op) + OPS[:place].count(op)  # how many earlier seeds have this op
    precisions = PRECISIONS_OF.get(op, ["exact"])
    precision, dtype, dims = precisions[turn % len(precisions)], rng.choice(["fp16", "bf16"]), rng.choice(DIMS)
    features = [name for name, chance in CHANCES[op].items() if rng.random() < chance]
    if op == "kvcache":
        features += [["e4m3_cache"], [], ["e4m3_cache", "e4m3_new"], [], [], ["e4m3_cache", "e4m3"], []][turn % 7]
        if turn % 6 == 4:
            dims = LATENT_DIMS[turn // 6 % len(LATENT_DIMS)]
            features += ["qv"] * (dims[0] == 64)
        elif "e4m3_cache" in features:
            dims = [dim + dim % 16 for dim in dims]
    elif op != "rotary":
        forms = ["dense", "packed"] if op == "merge" else ["dense", *["packed"] * 2 * (op != "staged")] * 2 + [*MASKS]
        features += [form for form in [rng.choice(forms)] if form != "dense"]
        features += [name for name in ("fp32_mask",) if rng.random() < 0.3]
        features += rng.choice([[], [], ["odd_mask"], ["odd_mask"], ["transposed_mask"], ["column_mask"]])
        features += ["e4m3"] * (op == "forward" and turn % 12 == 7)
    if "e4m3" in features:
        dtype = "bf16"
    elif seed % 22 == 12 and "e4m3_cache" not in features:
        dtype = "fp32"
    elif seed % 31 == 23:
        dims = DIMS_OFF_CUDA[seed // 31 % len(DIMS_OFF_CUDA)]
    present = {op, *features}
    return Variant(seed, op, precision, dtype, *dims, tuple(x for x in features if NEEDS.get(x, present) & present))
