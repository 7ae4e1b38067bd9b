"""Calls with random options, shapes, strides and values."""

import torch

from .ops_helpers import bounds

OPTIONS = (
    "is_causal",
    "scale",
    "window_size",
    "softcap",
    "alibi_slopes",
    "sinks",
    "dropout_p",
    "seqused_q",
    "seqused_k",
)
MASKS = ("bool_mask", "bias", "bool_key_mask", "key_bias")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


def draw_features(rng):
    """Which options a call has. With its dtype, head sizes and precision, they decide which kernel is compiled."""
    return [rng.choice(["packed", "packed", "dense", *MASKS]), *(name for name in OPTIONS if rng.random() < 0.35)]


def draw_call(rng, device, dtype, dim, value_dim, features, lengths):
    """Inputs and options, with random sizes, strides and values."""
    torch.manual_seed(rng.getrandbits(32))

    def tensor(*shape, dtype=dtype):
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.35 else list(range(len(shape)))
        return torch.empty_permuted(shape, order, device=device, dtype=dtype).copy_(torch.randn(shape))

    batch, kv_heads = rng.randint(1, 4), rng.randint(1, 3)
    heads, layout = kv_heads * rng.randint(1, 3), "packed" if "packed" in features else rng.choice(["HND", "NHD"])
    options, totals = {"align": rng.choice(["bottom_right", "top_left"])}, []
    for side in "qk":
        own = rng.choices(lengths, k=batch)
        if layout == "packed":
            options[f"cu_seqlens_{side}"] = bounds(own, device, rng.choice([torch.int32, torch.int64]))
            totals.append(sum(own) + rng.choice([0, 3]))
        else:
            own = [max(own)] * batch
            totals.append(own[0])
            options["tensor_layout"] = layout
        if f"seqused_{side}" in features:
            options[f"seqused_{side}"] = torch.tensor([rng.randint(0, n) for n in own], device=device)
    inputs = []
    for h, n, d in (heads, totals[0], dim), (kv_heads, totals[1], dim), (kv_heads, totals[1], value_dim):
        inputs.append(tensor(*{"HND": (batch, h, n, d), "NHD": (batch, n, h, d), "packed": (n, h, d)}[layout]))
    if (kind := features[0]) in MASKS:
        shape = [rng.choice([1, batch]), rng.choice([1, heads]), 1 if "key" in kind else totals[0], totals[1]]
        shape[3] = 1 if rng.random() < 0.15 else shape[3]
        mask = tensor(
            *shape[rng.choice([0, 0, 1, 2]) :], dtype=rng.choice([dtype, torch.float64]) if dim < 32 else dtype
        )
        options["attn_mask"] = mask > -0.5 if "bool" in kind else mask.masked_fill_(mask < -1, -torch.inf)
    choices = {
        "is_causal": True,
        "scale": rng.choice([0.0, -0.8, 1.0]) * dim**-0.5,
        "window_size": (rng.choice([-1, 0, 5, 140, 2**62]), rng.choice([-1, 0, 9, 70])),
        "softcap": rng.choice([0.5, 20.0]),
        "alibi_slopes": tensor(*rng.choice([(heads,), (batch, heads)])).abs() / 128,
        "sinks": tensor(heads),
        "dropout_p": 0.3,
    }
    return inputs, options | {name: value for name, value in choices.items() if name in features}
