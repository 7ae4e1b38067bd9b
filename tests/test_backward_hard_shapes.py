"""Shapes, strides and surroundings that break backward kernels."""

import pytest
import torch

from .cases import (
    assert_same_bits,
    attend_with_lse,
    each_align,
    on_gpu,
    random_packed,
    surrounded,
    uniform,
    uninterpreted,
)
from .gradient_cases import (
    assert_right_gradients,
    assert_same_gradients,
    both_backwards,
    check_each,
    check_gradients,
    dense,
    lengths_for,
    packed,
    pose,
    solve,
    watch_backward,
    with_options,
)
from .layouts import MANY, VIEWS, fused, misaligned, ragged, replaced

pytestmark = [both_backwards, pytest.mark.backward, pytest.mark.thinned]


def viewed(problem, view):
    """The view is applied to q, k and v, and to the incoming gradient."""
    grad_out = view(*[problem.grad_out] * 3)[0]
    return problem._replace(inputs=list(view(*problem.inputs)), grad_out=grad_out)


def compact(*tensors):
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def among_nan(*tensors):
    return [surrounded(x, torch.nan)[1] for x in tensors]


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(among_nan, id="among_nan"),
        # Triton would compile anew for rows that are not a multiple of 16 channels apart.
        *(uninterpreted(view, id=name) for name, view in VIEWS.items() if name != "padded_rows"),
    ],
)
def test_views_give_the_same_bits(backend, precision, device, view):
    length, sizes = (130, (2, 2, 2)) if device.type == "cuda" else (20, (1 + (backend == "torch"), 1, 1))
    problem = viewed(dense(device, length, length, sizes=sizes, deterministic=True), view)
    got, want = (solve(each, backend, precision) for each in (problem, viewed(problem, compact)))
    assert_same_gradients(got, want, problem)


def test_incoming_gradients_of_stride_zero(backend, precision, device):
    problem = dense(device, *lengths_for(device))
    grad_out, grad_lse = (x.new_ones(()).expand_as(x) for x in (problem.grad_out, problem.grad_lse))
    check_gradients(problem._replace(grad_out=grad_out, grad_lse=grad_lse), backend, precision)


@pytest.mark.uninterpreted
def test_a_call_leaves_nothing_behind_for_the_next(backend, precision, device):
    problem = dense(device, 128, 128, sizes=(1, 2, 2), deterministic=True)
    first = check_gradients(problem, backend, precision)
    others = {
        view.__name__: viewed(dense(device, 128, 128, sizes=(1, 2, 2), seed=1), view) for view in (fused, misaligned)
    }
    check_each([*others.items(), ("short", dense(device, 1, 131, sizes=(1, 2, 2)))], backend, precision)
    assert_same_gradients(solve(problem, backend, precision), first, problem)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(65_536, 1), (1, 65_537)])
def test_more_sequences_than_a_grid_axis_holds(backend, precision, device, batch, heads):
    if backend == "torch":
        pytest.skip("it has no grid")
    problem = dense(device, 4, 4, 64, sizes=(batch, heads, heads), dtype=torch.float16, is_causal=True)
    check_gradients(problem, backend, precision)


@pytest.mark.gpu
def test_80000_packed_sequences(backend, precision, device):
    inputs, lengths = random_packed(device, [4] * 80_000, [4] * 80_000)
    problem = pose(inputs, is_causal=True, **lengths)
    got = solve(problem, backend, precision)
    tensors = *inputs, problem.grad_out, problem.grad_lse, *got.values()
    for q, k, v, grad_out, grad_lse, *grads in zip(*(x.view(80_000, 1, 4, -1).chunk(4) for x in tensors), strict=True):
        part = pose([q, k, v], is_causal=True)._replace(grad_out=grad_out, grad_lse=grad_lse[..., 0])
        assert_right_gradients(dict(zip("qkv", grads, strict=True)), part, precision)


@pytest.mark.uninterpreted
@pytest.mark.precisions("fp8")
def test_every_key_length_in_fp8(backend, precision, device):
    lengths = range(1, 258, 32 if backend == "torch" else 1)  # that one has no tiles
    check_each(((k_len, dense(device, 37, k_len)) for k_len in lengths), backend, precision)


@pytest.mark.uninterpreted
@pytest.mark.precisions("fp8")
@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8), (64, 4), (71, 1)])
def test_head_counts_in_fp8(backend, precision, device, heads, kv_heads):
    """Each head's values have another size, so that another head's scale would show."""
    problem = dense(device, *((203, 333) if device.type == "cuda" else (5, 20)), sizes=(1, heads, kv_heads))
    problem.inputs[2].mul_(2 ** torch.arange(kv_heads, device=device)[:, None, None])
    check_gradients(problem, backend, precision)


@pytest.mark.uninterpreted
@each_align
def test_windows_over_fewer_keys_than_queries(backend, precision, device, align):
    windows = (16, 150), (0, 0), (7, 0)
    check_each(((x, dense(device, 300, 100, window_size=x, align=align)) for x in windows), backend, precision)


@pytest.mark.uninterpreted
@pytest.mark.precisions("int8_fp8", "fp8")
@pytest.mark.parametrize("name", ["v", "attn_mask", "sinks"])
def test_one_gradient_only_after_a_quantized_forward(backend, precision, device, name):
    if (backend, name) == ("cuda", "attn_mask"):
        pytest.skip("the cuda back end gives no gradient for a mask")
    q_len, k_len = lengths_for(device)
    terms = {"attn_mask": (uniform(device, 1, 2, q_len, k_len) * 4 - 2).bfloat16(), "sinks": 4 * uniform(device, 2)}
    options = {name: terms[name]} if name in terms else {}
    check_gradients(dense(device, q_len, k_len, sizes=(1, 2, 1), wanted=(name,), **options), backend, precision)


@pytest.mark.gpu
def test_a_side_stream_behind_a_slow_producer(backend, precision, device):
    """The incoming gradient is made after the forward, behind a delay of its own."""
    problem = dense(device, *lengths_for(device), deterministic=True)
    want = check_gradients(problem, backend, precision)  # compiling would outlast the producer
    leaves, grad_out = [x.clone() for x in problem.inputs], torch.zeros_like(problem.grad_out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        how = {"backend": backend, "precision": precision, **problem.options}
        results = attend_with_lse(*(x.requires_grad_() for x in leaves), **how)
        torch.cuda._sleep(200_000_000)
        got = torch.autograd.grad(results, leaves, (grad_out.copy_(problem.grad_out), problem.grad_lse))
    torch.cuda.synchronize()
    assert_same_gradients(dict(zip("qkv", got, strict=True)), want, problem)


@pytest.fixture(params=[False, uninterpreted(True)], ids=["any_order", "deterministic"])
def deterministic(request, poisoned_allocations, monkeypatch):
    """Whether a call is deterministic, although only that mode of torch's fills new memory with NaN."""
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    return request.param


@pytest.mark.parametrize(
    ("q_lens", "k_lens", "heads"),
    [pytest.param([5, 0, 33, 2], [66, 9, 17, 0], 1, id="four"), on_gpu(MANY[:12], MANY[70:82], 8, id="many")],
)
@pytest.mark.parametrize(
    ("form", "precision"),
    [("packed", "exact"), ("dense_seqused", "exact"), ("packed", "fp8"), uninterpreted("dense_seqused", "fp8")],
    indirect=["precision"],
)
def test_nan_outside_the_sequences_and_in_new_memory(
    backend, precision, device, form, q_lens, k_lens, heads, deterministic
):
    inputs, options, owners = ragged(device, form, q_lens, k_lens, heads)
    clean = pose(inputs, is_causal=True, deterministic=deterministic, **options)
    unused = owners[0] < 0
    poisoned = clean._replace(
        inputs=replaced(inputs, owners, lambda owner: owner < 0, lambda x: x * torch.nan),
        grad_out=clean.grad_out.masked_fill(unused[..., None, None], torch.nan),
        grad_lse=clean.grad_lse.masked_fill(unused[..., None, :], torch.nan),
    )
    assert_right_gradients(solve(poisoned, backend, precision), clean, precision)


@pytest.mark.uninterpreted
def test_no_sequence_changes_a_bit_of_another(backend, precision, device):
    inputs, options, owners = ragged(device, "packed", [9, 70, 11, 130], [30, 131, 10, 140])
    clean = pose(inputs, is_causal=True, deterministic=True, **options)
    *inputs, grad_out = (
        *replaced(inputs, owners, lambda owner: owner % 2 == 0, lambda x: x * torch.nan),
        *replaced([clean.grad_out], owners, lambda owner: owner % 2 == 0, lambda x: x * torch.nan),
    )
    got, want = (
        {
            name: x.where((owners[name != "q"] % 2 == 1)[:, None, None], 0)
            for name, x in solve(each, backend, precision).items()
        }
        for each in (clean._replace(inputs=inputs, grad_out=grad_out), clean)
    )
    assert_same_gradients(got, want, clean)


def test_nan_coming_back_to_rows_that_see_no_key(backend, precision, device, deterministic):
    q_len, k_len = reversed(lengths_for(device))
    clean = dense(device, q_len, k_len, is_causal=True, deterministic=deterministic)
    empty = torch.arange(q_len - k_len, device=device)
    grad_out, grad_lse = (x.index_fill(2, empty, torch.nan) for x in (clean.grad_out, clean.grad_lse))
    got = solve(clean._replace(grad_out=grad_out, grad_lse=grad_lse), backend, precision)
    assert_right_gradients(got, clean, precision)


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(
    ("q_lens", "k_lens"),
    [([0, 1, 0, 1], [4, 3, 0, 5]), uninterpreted([2, 3], [0, 0]), uninterpreted([0, 0], [2, 3]), ([], [])],
    ids=["some", "no_keys", "no_queries", "no_sequences"],
)
def test_empty_sequences(backend, precision, device, q_lens, k_lens):
    check_gradients(packed(device, q_lens, k_lens, is_causal=True), backend, precision)


@pytest.mark.uninterpreted
def test_rows_before_the_first_sequence(backend, precision, device, deterministic):
    inputs, _ = random_packed(device, [300], [300])
    lengths = {"cu_seqlens_q": torch.tensor([70, 90, 280]), "cu_seqlens_k": torch.tensor([131, 140, 300])}
    lengths = {name: x.to(device) for name, x in lengths.items()}
    check_gradients(pose(inputs, is_causal=True, deterministic=deterministic, **lengths), backend, precision)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "cu_seqlens",
    [uninterpreted([0, 200, 0, 200]), uninterpreted([200, 130, 50, -50]), [2**31 - 1, -(2**31), 30, 2**31 - 1]],
    ids=["overlapping", "falling", "wrapping"],
)
def test_bad_lengths_touch_nothing_outside(backend, precision, device, cu_seqlens, monkeypatch):
    """The back end writes into views with a margin on every side. In order, it must not wait for a turn forever."""
    margins = []

    def serve(run, call, card, tensors, results, gradients):
        buffers, views = zip(*(surrounded(x, 7.0) for x in gradients[:3]), strict=True)
        run(call, card, tensors, results, gradients._replace(**dict(zip("qkv", views, strict=True))))
        for gradient, view in zip(gradients, views, strict=False):
            gradient.copy_(view)
            view.fill_(7)
        margins.append(all((buffer == 7).all() for buffer in buffers))

    watch_backward(monkeypatch, backend, serve)
    lengths = [70, 60, 70] if device.type == "cuda" else [20, 10, 20]
    inputs, good = random_packed(device, lengths, lengths)
    buffers, views = zip(*(surrounded(x, 7.0) for x in inputs), strict=True)
    before, problem = [buffer.clone() for buffer in buffers], pose(views, is_causal=True, **good)
    bad = torch.tensor(cu_seqlens, dtype=torch.int32, device=device)
    trials = [(good, True), (good, False), (["cu_seqlens_q"], True), (["cu_seqlens_k"], True)]
    for sides, in_order in trials if device.type == "cuda" else trials[:1]:
        solve(with_options(problem, deterministic=in_order, **dict.fromkeys(sides, bad)), backend, precision)
    check_gradients(problem, backend, precision)
    assert set(margins) == {True}
    assert_same_bits(list(buffers), before)
