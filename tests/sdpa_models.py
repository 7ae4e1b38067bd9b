"""Tiny models that call SDPA, and a record of the calls that reach our ops."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from torch_attn_ops import dispatch

from .ops_helpers import randn

WIDTH = 128  # two heads of 64


class Attention(nn.Module):
    def __init__(self, attend=scaled_dot_product_attention, **options):
        super().__init__()
        self.qkv, self.attend, self.options = nn.Linear(WIDTH, 3 * WIDTH), attend, options

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return x + self.attend(q, k, v, **self.options).transpose(1, 2).reshape(x.shape)


class Stack(nn.Module):
    """`reentrant` is None for no checkpoints."""

    def __init__(self, *args, reentrant=None, **options):
        super().__init__()
        self.blocks, self.reentrant = nn.ModuleList(Attention(*args, **options) for _ in range(2)), reentrant

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def built(kind, device, *args, **options):
    torch.manual_seed(0)
    return kind(*args, **options).to(device, torch.bfloat16)


def tokens(device, length=9, batch=2, **how):
    return randn((batch, length, WIDTH), device=device, dtype=torch.bfloat16, **how)[0]


def compiled(function, backend="aot_eager", fullgraph=True, **how):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **how)


@pytest.fixture
def asked(monkeypatch):
    """Returns the precision that each forward has asked for since it was last called. SDPA's own leave no trace."""
    precisions, forward = [], dispatch.forward

    def watched(call, *rest):
        precisions.append(call.precision)
        return forward(call, *rest)

    def take():
        taken, precisions[:] = list(precisions), []
        return taken

    monkeypatch.setattr(dispatch, "forward", watched)
    return take
