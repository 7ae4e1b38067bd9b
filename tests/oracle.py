"""Attention written straight from its definition: naive, differentiable, and independent of the package."""

import torch

SCORES_AT_ONCE = 2**25


def attention(
    q,
    k,
    v,
    *,
    dtype=torch.float64,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    tensor_layout="HND",
    align="bottom_right",
    window_size=None,
    softcap=0.0,
    alibi_slopes=None,
    sinks=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    seqused_q=None,
    seqused_k=None,
    deterministic=False,
    backend="auto",
    precision="auto",
    q_descale=None,
    k_descale=None,
    v_descale=None,
    kept=None,
    power=1,
):
    """(out, lse), computed in `dtype`. With dropout, `kept` is the bool (B, H, Sq, Sk) of the entries that stay.

    V is weighted by the probabilities to the `power`. Their squares tell how rounding errors add up.
    """
    assert (kept is not None) == (dropout_p > 0)
    q, k, v = (x.to(dtype) for x in (q, k, v))
    packed = cu_seqlens_q is not None
    if packed:
        q, k, v = (x[None] for x in (q, k, v))
    if packed or tensor_layout == "NHD":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    heads, q_len, k_len = q.shape[1], q.shape[2], k.shape[2]
    group = heads // max(k.shape[1], 1)
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    left, right = window_size or (-1, -1)
    batch = len(cu_seqlens_q) - 1 if packed else len(q)
    if attn_mask is not None:
        attn_mask = attn_mask.expand(batch, heads, q_len, k_len)
    if alibi_slopes is not None:
        alibi_slopes = alibi_slopes.expand(batch, heads)
    sink = q.new_full((heads,), -torch.inf) if sinks is None else sinks.to(dtype)

    def whole_sequences(q, k, v, which):
        q, k, v = (
            x if descale is None else x * descale[which].repeat_interleave(group, 1)[..., None, None].to(dtype)
            for x, descale in ((q, q_descale), (k, k_descale), (v, v_descale))
        )
        rows = q.shape[2]
        step = max(1, SCORES_AT_ONCE // max(1, k.shape[:3].numel()))
        parts = [some_rows(q, k, v, which, slice(at, min(at + step, rows))) for at in range(0, max(rows, 1), step)]
        return tuple(torch.cat(part, 2) for part in zip(*parts, strict=True))

    def some_rows(q, k, v, which, span):
        rows, columns = q.shape[2], k.shape[2]
        j = torch.arange(columns, device=q.device)
        d = torch.arange(rows, device=q.device)[span, None] + (columns - rows if align == "bottom_right" else 0)
        score = scale * (q[:, :, span] @ k.mT)
        if softcap > 0:
            score = softcap * torch.tanh(score / softcap)
        if alibi_slopes is not None:
            score = score - (alibi_slopes[which, :, None, None].double() * (d - j).abs()).to(dtype)
        if attn_mask is not None:
            mask = attn_mask[which, :, span, :columns]
            score = score.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else score + mask.to(dtype)
        if is_causal:
            score = score.masked_fill(j > d, -torch.inf)
        if left >= 0:
            score = score.masked_fill(d - j > left, -torch.inf)
        if right >= 0:
            score = score.masked_fill(j - d > right, -torch.inf)
        score = torch.cat([score, sink[:, None, None].expand(len(q), heads, len(d), 1)], -1)
        empty = (score == -torch.inf).all(-1, keepdim=True)
        score = score.masked_fill(empty, 0)
        p = score.softmax(-1).masked_fill(empty, 0)[..., :-1]
        # Unlike logsumexp's, this form's gradient is the softmax even where the scores dwarf log(Sk).
        top = score.detach().amax(-1)
        lse = top + (score - top[..., None]).logsumexp(-1)
        if kept is not None:
            p = p * kept[which, :, span, :columns] / (1 - dropout_p)
        return p**power @ v, lse.masked_fill(empty[..., 0], -torch.inf)

    if packed or seqused_q is not None or seqused_k is not None:
        # With no keys, this gives what unused rows get, and ties the result to every input.
        out = q[..., :0] @ v[:, :, :0] + k[:, :, :0].sum()
        lse = sink[:, None].expand(q.shape[:3]).clone()
        for b in range(batch):
            row = slice(0, 1) if packed else slice(b, b + 1)
            queries, keys = _span(b, q_len, cu_seqlens_q, seqused_q), _span(b, k_len, cu_seqlens_k, seqused_k)
            out[row, :, queries], lse[row, :, queries] = whole_sequences(
                q[row, :, queries], k[row, :, keys], v[row, :, keys], slice(b, b + 1)
            )
    else:
        out, lse = whole_sequences(q, k, v, slice(None))
    if packed or tensor_layout == "NHD":
        out = out.transpose(1, 2).contiguous()
    return (out[0], lse[0]) if packed else (out, lse)


def _span(b, length, cu_seqlens, seqused):
    start, stop = (0, length) if cu_seqlens is None else cu_seqlens[b : b + 2].tolist()
    return slice(start, stop if seqused is None else start + int(seqused[b]))
