"""Attention in float64, which every error that the commands print is measured against."""

import itertools

import torch
from torch import Tensor

BLOCK_SCORES = 1 << 24  # held at a time: 128 MB


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = False, scale: float | None = None, rows: Tensor | None = None
) -> Tensor:
    """Attention over (batch, heads, tokens, dim) tensors, for the queries at `rows` or else for all of them."""
    batch, heads, q_len, dim = q.shape
    kv_heads, k_len = k.shape[1:3]
    rows = torch.arange(q_len, device=q.device) if rows is None else rows
    columns = torch.arange(k_len, device=q.device)
    scale = dim**-0.5 if scale is None else scale
    step = max(1, BLOCK_SCORES // k_len)
    out = q.new_empty((batch, heads, len(rows), v.shape[-1]), dtype=torch.float64)
    for sequence, head in itertools.product(range(batch), range(heads)):
        keys, values = (tensor[sequence, head * kv_heads // heads].double() for tensor in (k, v))
        for block, target in zip(rows.split(step), out[sequence, head].split(step), strict=True):
            scores = (q[sequence, head, block].double() * scale) @ keys.T
            if is_causal:
                hidden = columns > block[:, None] + (k_len - q_len)
                # The second fill is for a row with no visible key, whose softmax is NaN and whose output is zero.
                weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1).masked_fill_(hidden, 0)
            else:
                weights = scores.softmax(-1)
            target.copy_(weights @ values)
    return out


def relative_l1(out: Tensor, expected: Tensor) -> float:
    """sum|out - expected| / sum|expected|; zero where both are all zeros."""
    difference = (out.double() - expected).abs().sum()
    return 0.0 if difference == 0 else float(difference / expected.abs().sum())
