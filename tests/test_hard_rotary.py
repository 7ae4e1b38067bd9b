"""Sizes and surroundings that could break `rotary`'s kernels, in both passes."""

import pytest
import torch

from torch_attn_ops import rotary

from . import cache_oracle
from .cache_cases import assert_rounded, rotary_tables
from .cases import assert_same_bits
from .ops_helpers import bounds, randn


def tokens(device, *shape):
    """x, and an incoming gradient."""
    return randn(shape, shape, device=device, dtype=torch.bfloat16)


def with_gradient(turn, x, incoming, *tables, **options):
    out = turn(x := x.detach().requires_grad_(), *tables, **options)
    return out.detach(), *torch.autograd.grad(out, x, incoming)


def assert_right(got, x, incoming, *tables, **options):
    want = with_gradient(cache_oracle.rotary, x.double(), incoming.double(), *tables, **options)
    for name, ours, exact in zip(("the result", "the gradient"), got, want, strict=True):
        assert ours.isfinite().all(), name
        assert_rounded(ours, exact, name)


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize("lengths", [[0, 1, 0, 5], [0, 0]], ids=str)
def test_nan_in_trailing_rows_and_in_their_gradients(backend, device, lengths):
    given, cu_seqlens = tokens(device, 9, 3, 64), bounds(lengths, device)
    tables = rotary_tables(device, 9, 32)
    poisoned = [x.index_fill(0, torch.arange(sum(lengths), 9, device=device), torch.nan) for x in given]
    got = with_gradient(rotary, *poisoned, *tables, cu_seqlens=cu_seqlens, backend=backend)
    assert_right(got, *given, *tables, cu_seqlens=cu_seqlens)


@pytest.mark.usefixtures("poisoned_allocations")
def test_no_packed_sequences(backend, device):
    given = [x * torch.nan for x in tokens(device, 9, 3, 64)]
    got = with_gradient(rotary, *given, *rotary_tables(device, 9, 32), cu_seqlens=bounds([], device), backend=backend)
    assert_same_bits(got, [torch.zeros_like(x) for x in given])


@pytest.mark.uninterpreted
@pytest.mark.parametrize("heads", [28, 40, 64, 71])
def test_head_counts(backend, device, heads):
    given = *tokens(device, 2, heads, 3, 64), *rotary_tables(device, 3, 64)
    assert_right(with_gradient(rotary, *given, backend=backend), *given)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "packed"), [(65_536, False), (80_000, True)])
def test_more_sequences_than_a_grid_axis_holds(backend, device, batch, packed):
    """The oracle takes the sequences for the heads of one."""
    given, tables = tokens(device, 1, batch, 4, 64), rotary_tables(device, 4, 32)
    shape, cu_seqlens = ((-1, 1, 64), bounds([4] * batch, device)) if packed else ((batch, 1, 4, 64), None)
    got = with_gradient(rotary, *(x.view(shape) for x in given), *tables, cu_seqlens=cu_seqlens, backend=backend)
    assert_right([x.view(1, batch, 4, 64) for x in got], *given, *tables)


@pytest.mark.gpu
def test_a_side_stream_behind_a_slow_producer(backend, device):
    source, tables = tokens(device, 2, 5, 33, 64)[0], rotary_tables(device, 33, 64)
    x, want = torch.zeros_like(source), rotary(source, *tables, backend=backend)  # compiling would outlast the producer
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        got = rotary(x.copy_(source), *tables, backend=backend)
    torch.cuda.synchronize()
    assert_same_bits(got, want)
