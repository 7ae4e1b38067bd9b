"""Random sizes, and random ways for a tensor to lie in memory."""

import torch

from .cache_oracle import bits

TILES = 16, 32, 64, 64, 128, 128, 192, 256, 512


def draw_length(rng, longest, least=0):
    """Mostly beside the edge of a tile."""
    kind, anywhere = rng.random(), int(longest ** rng.uniform(0.45, 1))
    if kind < 0.12:
        return rng.randint(least, 9)
    tile = rng.choice([tile for tile in TILES if tile <= anywhere] or [16])
    return anywhere if kind < 0.35 else max(anywhere // tile, 1) * tile + rng.choice([-1, 0, 1])


def draw_heads(rng, odd):
    """(heads, kv_heads)"""
    kv_heads, group = rng.choice([1, 1, 2, 2, 3, 4, 8, 12, 40, 67]), rng.choice([1, 1, 1, 2, 3, 4, 7, 8, 16, 64])
    return (kv_heads | odd) * (group | odd), kv_heads | odd


def draw_batch(rng):
    return rng.choice([1, 1, 2, 2, 3, 4, 5, 9, 17])


def is_affordable(longest, all_heads, elements, scores):
    """Whether the oracle, and Triton's interpreter, have time and memory for so many in a run of this size."""
    return all_heads <= longest // 12 and elements <= 1000 * longest and scores <= longest**2


def draw_window(rng, below):
    """A side of a window that hides something from a call with so many tokens."""
    return min(rng.choice([0, 1, 5, draw_length(rng, below), draw_length(rng, below)]), below - 1)


def blank(like, *shape):
    return like.new_full(shape, torch.nan if like.is_floating_point() else 1)


def contiguous(rng, x):
    return x.contiguous()


def permuted(rng, x):
    order = [*rng.sample(range(x.ndim - 1), x.ndim - 1), x.ndim - 1]
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def padded(rng, x):
    """Amid NaN. The rows are as aligned as they were, and no stride changes its parity."""
    margins = [*(rng.choice([0, 0, 1]) for _ in x.shape[1:]), 16]
    buffer = blank(x, *(size + 2 * margin for size, margin in zip(x.shape, margins, strict=True)))
    return buffer[tuple(slice(at, at + size) for size, at in zip(x.shape, margins, strict=True))].copy_(x)


def misaligned(rng, x):
    offset = rng.choice([1, 2, 3])
    return blank(x, x.numel() + offset)[offset:].view(x.shape).copy_(x)


def spaced(rng, x):
    return blank(x, *x.shape, 2)[..., 1].copy_(x)


def columns_first(rng, x):
    return x.mT.contiguous().mT if x.shape[-2] > 1 else x.contiguous()


def draw_view(rng, x, odd, aligned=False):
    """A copy of x. Kernels copy one that is not `aligned`."""
    views = [contiguous, contiguous, padded, *[permuted] * (not odd)]
    return rng.choice(views if aligned else [*views, *views, misaligned, spaced, columns_first])(rng, x)


def fused(tensors, axis):
    """As slices of one buffer."""
    whole = torch.cat([bits(x) for x in tensors], axis).view(tensors[0].dtype)
    return list(whole.split([x.shape[axis] for x in tensors], axis))


def repeated(x, axes):
    """x's first entries along these axes, with strides of 0."""
    return x[tuple(slice(0, 1 if axis in axes else None) for axis in range(x.ndim))].expand(x.shape)


def with_round_strides(x, odd_rows=False):
    """A copy in which 16 divides every stride but the last. With `odd_rows` the rows start anywhere."""
    strides = [1, x.shape[-1] | 17 if odd_rows else x.shape[-1] + -x.shape[-1] % 16]
    for size in x.shape[-2::-1]:
        strides.append(strides[-1] * size + -strides[-1] * size % 16)
    return blank(x, strides[x.ndim] + 1).as_strided(x.shape, strides[x.ndim - 1 :: -1], int(odd_rows)).copy_(x)
