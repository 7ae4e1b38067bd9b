"""Attention and its gradients in float64, which every error that the commands print is measured against."""

import itertools

import torch
from torch import Tensor

from ..backends.torch import dropout
from ..integrations._measuring import relative_l1 as relative_l1

BLOCK_SCORES = 1 << 24  # held at a time: 128 MB
GRADIENTS = ("dq", "dk", "dv")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    rows: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """Attention over (batch, heads, tokens, dim) tensors, for the queries at `rows` or else for all of them.

    The options are the ops', in the forms that `bench` uses: all heads share the mask, slopes are (heads,), and
    `cu_seqlens` divides queries and keys alike. Dropout is for sequences that are not packed.
    """
    batch, heads, q_len, dim = q.shape
    kv_heads, k_len = k.shape[1:3]
    rows = torch.arange(q_len, device=q.device) if rows is None else rows
    columns = torch.arange(k_len, device=q.device)
    scale = dim**-0.5 if scale is None else scale
    left, right = window_size[0], 0 if is_causal else window_size[1]
    step = max(1, BLOCK_SCORES // k_len)
    out = q.new_empty((batch, heads, len(rows), v.shape[-1]), dtype=torch.float64)
    for block, target in zip(rows.split(step), out.split(step, 2), strict=True):
        ahead = columns - (block[:, None] + k_len - q_len)
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        if cu_seqlens is not None:
            owners = torch.bucketize(columns, cu_seqlens, right=True)
            hidden |= owners != owners[block, None]
        bias = out.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        if attn_mask is not None:
            mask = attn_mask.expand(q_len, k_len)[block]
            bias += torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask
        kept = None if seed is None else _kept(seed, dropout_p, batch, heads, block, k_len)
        for sequence, head in itertools.product(range(batch), range(heads)):
            keys, values = (tensor[sequence, head * kv_heads // heads].double() for tensor in (k, v))
            scores = (q[sequence, head, block].double() * scale) @ keys.T
            if softcap:
                scores = (scores / softcap).tanh_() * softcap
            if alibi_slopes is not None:
                scores -= alibi_slopes[head].double() * ahead.abs()
            # A row with no visible key has a softmax of NaN, and an output of zero.
            weights = scores.add_(bias).softmax(-1).masked_fill_(bias == -torch.inf, 0)
            if sinks is not None:
                weights *= (scores.logsumexp(-1, keepdim=True) - sinks[head]).sigmoid()
            if kept is not None:
                weights = weights * kept[sequence, head] / (1 - dropout_p)
            target[sequence, head] = weights @ values
    return out


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor,
    *,
    rows: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """dq, dk and dv of `attention`. With `rows`, dq is of those queries, and dk and dv are only their share."""
    batch, heads, q_len, dim = q.shape
    kv_heads, k_len = k.shape[1:3]
    rows = torch.arange(q_len, device=q.device) if rows is None else rows
    columns = torch.arange(k_len, device=q.device)
    scale = dim**-0.5 if scale is None else scale
    step = max(1, BLOCK_SCORES // k_len)
    dq = q.new_empty((batch, heads, len(rows), dim), dtype=torch.float64)
    dk, dv = (torch.zeros_like(tensor, dtype=torch.float64) for tensor in (k, v))
    for block, target in zip(rows.split(step), dq.split(step, 2), strict=True):
        hidden = (columns > block[:, None] + k_len - q_len) & is_causal
        for sequence, head in itertools.product(range(batch), range(heads)):
            shared = sequence, head * kv_heads // heads
            keys, values = k[shared].double(), v[shared].double()
            queries, incoming = q[sequence, head, block].double() * scale, grad_out[sequence, head, block].double()
            weights = (queries @ keys.T).masked_fill_(hidden, -torch.inf).softmax(-1).masked_fill_(hidden, 0)
            delta = (incoming * (weights @ values)).sum(-1, keepdim=True)
            grad_scores = (incoming @ values.T).sub_(delta).mul_(weights)
            target[sequence, head] = grad_scores @ keys * scale
            dk[shared].addmm_(grad_scores.T, queries)
            dv[shared].addmm_(weights.T, incoming)
    return dq, dk, dv


def _kept(seed: Tensor, dropout_p: float, batch: int, heads: int, rows: Tensor, keys: int) -> Tensor:
    batches = torch.arange(batch, device=seed.device)
    spans = (slice(row, row + 1) for row in rows.tolist())
    return torch.cat([dropout.kept(seed, dropout_p, batches, slice(0, heads), row, slice(0, keys)) for row in spans], 2)


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding that pairs the two halves of the channels."""
    first, second = x.double().chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def evenly_spaced(length: int, most: int, device: torch.device) -> Tensor:
    """The indices at which a long output is checked, its first and last among them."""
    return torch.linspace(0, length - 1, min(most, length), dtype=torch.float64).long().to(device)
