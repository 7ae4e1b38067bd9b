"""Inputs that lie awkwardly in memory: ragged batches and odd views."""

import random

import torch

from .cases import DIM, random_packed, random_qkv

MANY = random.Random(0).choices([0, 1, 17, 63, 64, 65, 128, 191, 192, 193, 300, 385, 640, 1001], k=140)


def ragged(device, form, q_lens, k_lens, heads=1):
    """Inputs with tokens before heads, their options, and the sequence of each q and k token: -1 if it has none."""
    sizes, options, owners, slots = {"heads": heads, "kv_heads": -(-heads // 4)}, {}, [], []
    for side, lengths in ("q", q_lens), ("k", k_lens):
        slots.append([max(lengths) + 5 if form == "dense_seqused" else n + 5 * (form != "packed") for n in lengths])
        owner = [b if at < n else -1 for b, n in enumerate(lengths) for at in range(slots[-1][b])]
        owners.append(torch.tensor(owner + [-1] * 70 * (form != "dense_seqused"), device=device))
        if form != "packed":
            options[f"seqused_{side}"] = torch.tensor(lengths, device=device)
    if form == "dense_seqused":
        inputs = random_qkv(device, slots[0][0], slots[1][0], DIM, batch=len(q_lens), **sizes)
        owners = [owner.view(len(q_lens), -1) for owner in owners]
        return [x.transpose(1, 2) for x in inputs], options | {"tensor_layout": "NHD"}, owners
    inputs, lengths = random_packed(device, *slots, trailing=70, **sizes)
    return inputs, options | lengths, owners


def replaced(inputs, owners, chosen, change):
    """The inputs, with `change` applied to the tokens whose owner is chosen."""
    return [change(x).where(chosen(owners[at > 0])[..., None, None], x) for at, x in enumerate(inputs)]


def fused(q, k, v):
    return torch.stack([x.transpose(1, 2) for x in (q, k, v)], 2).transpose(1, 3).unbind(2)


def misaligned(*tensors):
    return [x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x) for x in tensors]


def padded_rows(*tensors):
    return [x.new_empty(*x.shape[:3], x.shape[3] + 8)[..., :-8].copy_(x) for x in tensors]


def columns_first(*tensors):
    return [x.mT.contiguous().mT for x in tensors]


def expanded(axis):
    return lambda *tensors: [x.narrow(axis, 0, 1).expand(x.shape) for x in tensors]


VIEWS = {view.__name__: view for view in (fused, misaligned, padded_rows, columns_first)}
VIEWS |= {f"expanded_{name}": expanded(axis) for axis, name in enumerate(["batch", "heads", "tokens"])}
