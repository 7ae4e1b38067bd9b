"""`rotary`'s results and gradient, on every back end."""

import pytest
import torch

from torch_attn_ops import rotary

from . import cache_oracle
from .cache_cases import assert_rounded, rotary_tables
from .cache_oracle import E4M3, bits
from .cases import assert_same_bits, skip_unless_served, surrounded
from .ops_helpers import bounds, randn

each_style = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def tokens(device, *shape, dtype=torch.bfloat16, seed=0):
    return randn(shape, device=device, dtype=dtype, seed=seed)[0]


def check(x, cos, sin, backend, **options):
    before = x.clone()
    out = rotary(x, cos, sin, backend=backend, **options)
    assert (out.shape, out.dtype, out.is_contiguous()) == (x.shape, x.dtype, True)
    assert_rounded(out, cache_oracle.rotary(x, cos, sin, **options))
    assert torch.equal(bits(x), bits(before))
    return out


@pytest.mark.parametrize(("interleaved", "turned"), [(False, [-3, 2, 1, 4, 5, 6]), (True, [-2, 1, 3, 4, 5, 6])])
def test_a_quarter_turn_of_the_first_pair(interleaved, turned):
    x, cos, sin = torch.arange(1.0, 7).view(1, 1, 1, 6), torch.tensor([[0.0, 1]]), torch.tensor([[1.0, 0]])
    assert check(x, cos, sin, "torch", interleaved=interleaved).flatten().tolist() == turned


@each_style
@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("offsets", [None, [7, 0]], ids=["from zero", "offsets"])
def test_dense(backend, backends_run, device, offsets, layout, interleaved):
    options = {"offsets": offsets and torch.tensor(offsets, device=device), "interleaved": interleaved}
    check(tokens(device, 2, 5, 33, 64), *rotary_tables(device, 40, 64), backend, tensor_layout=layout, **options)
    assert backends_run == [backend]


@pytest.mark.usefixtures("poisoned_allocations")
@each_style
def test_packed_sequences_start_anew_and_other_rows_are_zero(backend, device, interleaved):
    x, options = tokens(device, 80, 3, 64), {"cu_seqlens": bounds([0, 70, 1, 0, 4, 0], device) + 2}
    x[:2] = x[77:] = torch.nan
    for offsets in None, torch.tensor([99, 0, 69, -5, 3, 0], device=device):
        check(x, *rotary_tables(device, 70, 32), backend, offsets=offsets, interleaved=interleaved, **options)


@each_style
@pytest.mark.parametrize(("dim", "rotary_dim"), [(128, 48), (192, 160), (576, 64), (13, 10)])
def test_channels_past_the_rotary_keep_their_bits(backend, device, dim, rotary_dim, interleaved):
    if backend == "cuda" and rotary_dim % 16:
        pytest.skip("the cuda back end turns multiples of 16 channels")
    x = tokens(device, 1, 2, 9, dim)
    x[..., -3:] = torch.tensor([torch.nan, -0.0, torch.inf])
    out = check(x, *rotary_tables(device, 9, rotary_dim), backend, interleaved=interleaved)
    assert torch.equal(bits(out)[..., rotary_dim:], bits(x)[..., rotary_dim:])


@pytest.mark.parametrize(
    ("dtype", "table_dtype"),
    [
        (torch.float16, torch.float16),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float32),
        (torch.float64, torch.float64),
        *((torch.bfloat16, each) for each in (torch.bfloat16, torch.float16, torch.float64, E4M3, torch.float8_e5m2)),
    ],
    ids=str,
)
def test_dtypes(backend, device, dtype, table_dtype):
    skip_unless_served(backend, dtype)
    check(tokens(device, 2, 2, 19, 64, dtype=dtype), *rotary_tables(device, 19, 64, table_dtype), backend)


def test_views_give_the_same_bits(backend, device):
    given = tokens(device, 2, 1, 19, 64).expand(2, 3, 19, 64), *rotary_tables(device, 19, 64)
    want = check(given[0].contiguous(), *given[1:], backend)
    for view in (
        lambda x: x,
        lambda x: surrounded(x, torch.nan)[1],
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    ):
        assert_same_bits(rotary(*map(view, given), backend=backend), want)


def test_positions_that_the_tables_lack_give_nan(backend, device):
    tables = [surrounded(table, 0.5)[1] for table in rotary_tables(device, 10, 32)]
    offsets = torch.tensor([4, 5, -1, 2**31 - 1, -(2**31), 2**32], device=device)
    out = check(tokens(device, 6, 2, 6, 64), *tables, backend, offsets=offsets)
    assert out[:, 0, :, 0].isnan().sum(1).tolist() == [0, 1, 1, 6, 6, 6]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("bad", [[0, 9, 4, 12], [-5, 2, 4, 12], [0, 2, 4, 9000], [2**31 - 1, -(2**31), 5, -1]], ids=str)
def test_bad_cu_seqlens_read_nothing_outside(backend, device, bad):
    x = surrounded(tokens(device, 12, 2, 64), torch.inf)[1]
    out = rotary(x, *rotary_tables(device, 20, 32), cu_seqlens=torch.tensor(bad, device=device), backend=backend)
    assert ((out[..., 32:] == x[..., 32:]) | (out[..., 32:] == 0)).all()


@each_style
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_gradient(backend, device, packed, interleaved):
    shape, tables = (12, 3, 64) if packed else (2, 3, 12, 64), rotary_tables(device, 20, 32)
    options = {"offsets": torch.tensor([8, 1], device=device), "interleaved": interleaved}
    options["cu_seqlens"] = bounds([3, 7], device) if packed else None
    x, incoming = tokens(device, *shape).requires_grad_(), tokens(device, *shape[1:], seed=1).expand(shape)
    exact = x.detach().double().requires_grad_()
    rotary(x, *tables, backend=backend, **options).backward(incoming)
    cache_oracle.rotary(exact, *tables, **options).backward(incoming.double())
    assert_rounded(x.grad, exact.grad)


@pytest.mark.parametrize("shape", [(0, 2, 3, 64), (2, 0, 3, 64), (2, 2, 0, 64)], ids=str)
def test_empty(backend, device, shape):
    check(tokens(device, *shape), *rotary_tables(device, 3, 64), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65537, 1, 2, 64), (1, 65537, 2, 64), (1, 1, 2**17 + 1, 64)], ids=str)
def test_more_than_a_grid_axis_holds(backend, device, shape):
    x, tables = tokens(device, *shape), rotary_tables(device, shape[2], 64)
    want = cache_oracle.rotary(x.view(1, -1, *shape[2:]), *tables).view(shape)
    assert_rounded(rotary(x, *tables, backend=backend), want)


@pytest.mark.gpu
def test_a_captured_call_follows_new_offsets_and_lengths(backend, device):
    x, tables = tokens(device, 80, 3, 64), rotary_tables(device, 100, 32)
    options = {"cu_seqlens": bounds([40, 40], device), "offsets": torch.tensor([0, 0], device=device)}
    check(x, *tables, backend, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = rotary(x, *tables, backend=backend, **options)
    options["cu_seqlens"].copy_(bounds([1, 75], device))
    options["offsets"].copy_(torch.tensor([99, 7]))
    graph.replay()
    assert_rounded(out, cache_oracle.rotary(x, *tables, **options))
