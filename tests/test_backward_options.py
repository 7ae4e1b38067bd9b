"""Gradients with each option alone, with all at once, and with random combinations."""

import itertools
import random

import pytest
import torch

from .cases import ROUNDING, every_option, on_gpu, uniform, uninterpreted
from .conftest import HAS_FP8
from .gradient_cases import (
    assert_right_gradients,
    both_backwards,
    check_each,
    check_gradients,
    dense,
    lengths_for,
    packed,
    pose,
    solve,
    truth,
)
from .layouts import MANY
from .random_cases import DTYPES, draw_call, draw_features

pytestmark = pytest.mark.backward


def sizes_for(device):
    """(batch, heads, kv_heads, q_len, k_len). The last has more tiles than a card has multiprocessors.

    Triton compiles anew for which strides are multiples of 16. With these sizes none of a mask's is.
    """
    if device.type == "cpu":
        return [(1, 2, 1, 37, 70)]
    return [(2, 4, 1, 203, 333), (2, 4, 2, 3, 777), (2, 4, 4, 707, 259), (3, 12, 4, 601, 733)]


def alone(name, device, batch, heads, q_len, k_len):
    slopes = 2 ** (-8 * uniform(device, batch, heads))
    return {
        "softcap": [{"softcap": 1.5}, {"softcap": 50.0}],
        "alibi": [{"alibi_slopes": slopes}, {"alibi_slopes": slopes, "align": "top_left"}],
        "sinks": [{"sinks": 2 + 4 * uniform(device, heads)}],
        "dropout": [{"dropout_p": 0.3}, {"dropout_p": 0.9}],
        "window": [{"window_size": (k_len // 2, 9)}, {"window_size": (7, 0), "align": "top_left"}],
        "scale": [{"scale": -0.06}, {"scale": 0.0}],
        "bool_mask": [{"attn_mask": uniform(device, batch, heads, q_len, k_len) > 0.4}],
        "float_mask": [{"attn_mask": bias(device, batch, heads, q_len, k_len)}],
        "key_mask": [{"attn_mask": uniform(device, batch, 1, 1, k_len) > 0.4}],
    }[name]


def bias(device, *shape):
    """A tenth of it is -inf, unless it has few entries."""
    values = uniform(device, *shape) * 4 - 2
    return values.masked_fill(values < (-1.6 if values.numel() > 30 else -2), -torch.inf).bfloat16()


ALONE = ["softcap", "alibi", "sinks", "dropout", "window", "scale", "bool_mask", "float_mask", "key_mask"]


def problems_with(name, device):
    for batch, heads, kv_heads, *lengths in sizes_for(device):
        choices = alone(name, device, batch, heads, *lengths)
        for at, options in enumerate(choices if device.type == "cuda" else choices[:1]):
            yield (*lengths, at), dense(device, *lengths, sizes=(batch, heads, kv_heads), **options)


@pytest.mark.parametrize("name", ALONE)
def test_one_option(backend, device, name):
    check_each(problems_with(name, device), backend)


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.needs_fp8
def test_one_option_in_fp8_on_the_torch_back_end(device, name):
    """Each would be compiled anew for the kernels, which get them a few at a time below."""
    check_each(problems_with(name, device), "torch", "fp8")


@both_backwards
@pytest.mark.thinned
@pytest.mark.parametrize("form", ["dense", "packed"])
def test_every_option_at_once(backend, precision, device, form):
    """The packed call has a negative scale, and no softcap, under which fp8 leaves K's mean alone.

    K's offset makes it matter that fp8 adds the mean's share back, to the scores and to dQ.
    """

    def problems():
        for sizes, offset in zip(sizes_for(device), itertools.cycle([3, 0])):
            inputs, options = every_option(device, form, sizes)
            inputs[1] += offset
            yield sizes, pose(inputs, **options | ({"softcap": 0.0, "scale": -0.07} if form == "packed" else {}))

    check_each(problems(), backend, precision)


@pytest.mark.precisions("fp8")
def test_fp8_with_hidden_keys_that_are_huge(backend, precision, device):
    q_len, k_len = lengths_for(device)
    problem = dense(device, q_len, k_len, sizes=(2, 1, 1), attn_mask=(mask := bias(device, 2, 1, 1, k_len)))
    for x in problem.inputs[1:]:
        x[mask[:, 0] == -torch.inf] *= 1000
    check_gradients(problem, backend, precision)


@pytest.mark.gpu
def test_window_edges_near_those_of_tiles(backend, device):
    sides = itertools.product([0, 1, 31, 64, 127, 128, 129, 320], [0, 1, 63, 128])
    shapes = itertools.cycle([(385, 385, "top_left"), (300, 100, "bottom_right"), (321, 601, "bottom_right")])
    problems = (
        (window, dense(device, q_len, k_len, window_size=window, align=align))
        for window, (q_len, k_len, align) in zip(sides, shapes, strict=False)
    )
    check_each(problems, backend)


@pytest.mark.parametrize(
    ("q_lens", "k_lens", "heads"),
    [pytest.param([3, 0, 70, 20], [66, 5, 40, 0], 1, id="four"), on_gpu(MANY[:24], MANY[70:94], 8, id="many_tiles")],
)
@pytest.mark.parametrize("form", ["packed", "dense_seqused"])
def test_sequences_of_their_own_lengths(backend, device, form, q_lens, k_lens, heads):
    aligns = ["bottom_right", "top_left"][: 1 + (device.type == "cuda")]
    problems = ((align, packed(device, q_lens, k_lens, heads, form, is_causal=True, align=align)) for align in aligns)
    check_each(problems, backend)


@pytest.mark.parametrize("kind", ["bool", uninterpreted("float")])
def test_a_mask_of_whole_blocks(backend, device, kind):
    """Kernels skip the blocks that are hidden. Some queries see no key, and some keys no query."""

    def problems():
        q_len, k_len, batch, heads = (707, 901, 2, 12) if device.type == "cuda" else (131, 195, 1, 1)
        for block in (32, 64, 128, 192) if device.type == "cuda" else (64,):
            shown = uniform(device, batch, heads, q_len // block + 1, k_len // block + 1) > 0.5
            shown[..., 1, :] = shown[..., 2] = False
            shown = shown.repeat_interleave(block, 2).repeat_interleave(block, 3)[..., :q_len, :k_len].contiguous()
            mask = shown if kind == "bool" else torch.where(shown, 0, -torch.inf).bfloat16()
            yield block, dense(device, q_len, k_len, sizes=(batch, heads, heads), attn_mask=mask)

    check_each(problems(), backend)


def test_nan_coming_back_to_rows_that_a_mask_empties(backend, device):
    q_len, k_len = reversed(lengths_for(device))
    mask, empty = uniform(device, q_len, k_len) > 0.4, torch.arange(2, q_len, 5, device=device)
    clean = dense(device, q_len, k_len, attn_mask=mask.index_fill(0, empty, False))
    grad_out, grad_lse = (x.index_fill(2, empty, torch.nan) for x in (clean.grad_out, clean.grad_lse))
    assert_right_gradients(solve(clean._replace(grad_out=grad_out, grad_lse=grad_lse), backend), clean)


def test_huge_scores_in_one_head_of_one_sequence(backend, device):
    """A kernel may take a shortcut in the other heads, and has to tell them apart."""
    problem = dense(device, 70, 70, sizes=(2, 2, 2))
    if device.type == "cpu":  # NumPy's order of summing depends on the tiles' shapes, so the products must be exact
        for x in problem.inputs[:2]:
            x.mul_(8).round_().div_(8)
    problem.inputs[0][1, 1] *= 2**25
    got, want = solve(problem, backend)["v"], truth(problem)["v"]
    torch.testing.assert_close(got.double(), want, atol=0.03, rtol=ROUNDING[torch.bfloat16])


def test_the_gradient_of_lse_alone(backend, device):
    problem = dense(device, *lengths_for(device))
    got = check_gradients(problem._replace(grad_out=torch.zeros_like(problem.grad_out)), backend)
    assert got["q"].any()


@pytest.mark.parametrize("last", ["qk", "q1", "1k", uninterpreted("11")])
def test_the_gradient_of_a_mask_in_every_shape(backend, device, last):
    if backend == "cuda":
        pytest.skip("the cuda back end gives no gradient for a mask")
    # Strides that are all multiples of 16 share Triton's kernels.
    q_len, k_len = (208, 336) if device.type == "cuda" else (20, 70)
    sizes = {"1": 1, "b": 2, "h": 2, "q": q_len, "k": k_len}
    shapes = [first + last for first in ("b1", "bh", "1h", "11", "h", "")] + {"1k": ["k"], "11": ["1", ""]}.get(
        last, []
    )

    def problems():
        for axes in shapes[: 1 if (backend, device.type) == ("triton", "cpu") else None]:
            mask = bias(device, 1, *(sizes[axis] for axis in axes))[0]
            yield axes, dense(device, q_len, k_len, sizes=(2, 2, 1), attn_mask=mask, wanted=(*"qkv", "attn_mask"))

    check_each(problems(), backend)


@pytest.mark.uninterpreted
def test_an_expanded_mask_gets_a_gradient_for_each_entry(backend, device):
    q_len, k_len = lengths_for(device)
    mask = bias(device, 1, 1, 1, k_len).expand(2, 2, q_len, k_len)
    problem = dense(device, q_len, k_len, sizes=(2, 2, 1), attn_mask=mask, wanted=("attn_mask",))
    if backend == "cuda":
        with pytest.raises(ValueError, match="attn_mask needs a gradient"):
            check_gradients(problem, backend)
    else:
        check_gradients(problem, backend)


@pytest.mark.parametrize("name", [*map(uninterpreted, ["q", "k", "v", "attn_mask"]), "sinks"])
def test_one_gradient_only(backend, device, name):
    if (backend, name) == ("cuda", "attn_mask"):
        pytest.skip("the cuda back end gives no gradient for a mask")
    q_len, k_len = lengths_for(device)
    options = {"attn_mask": {name: bias(device, 1, 2, q_len, k_len)}, "sinks": {name: 4 * uniform(device, 2)}}
    check_gradients(dense(device, q_len, k_len, sizes=(1, 2, 1), wanted=(name,), **options.get(name, {})), backend)


def random_problem(seed, draw, device, lengths, mask_gradient):
    """The seed decides which kernels are compiled, and the draw all else."""
    rng = random.Random(f"backward {seed}")
    dtype, features = DTYPES[rng.choice(["fp16", "bf16"])], draw_features(rng)
    dims = rng.choice([(64, 64), (128, 128), (40, 136), (256, 256)])
    inputs, options = draw_call(random.Random(f"{seed} {draw}"), device, dtype, *dims, features, lengths)
    problem = pose(inputs, **options)
    if mask_gradient and "bias" in features[0]:
        return problem._replace(wanted=(*problem.wanted, "attn_mask"))
    return problem


@pytest.mark.parametrize("seed", [uninterpreted(0), 1, *map(uninterpreted, range(2, 5))])
def test_random_combinations(backend, device, seed):
    lengths = [0, 1, 7, 64, 129, 192, 333, 641] if device.type == "cuda" else [1, 7, 40]
    draws = range(1 if device.type == "cpu" or backend == "triton" else 6)  # Triton compiles for strides too
    problems = ((draw, random_problem(seed, draw, device, lengths, backend != "cuda")) for draw in draws)
    check_each(problems, backend, "fp8" if seed % 3 == 1 and HAS_FP8 else "exact")


@pytest.mark.needs_fp8
def test_random_combinations_in_fp8_on_the_torch_back_end(device):
    problems = ((seed, random_problem(seed, 0, device, [0, 1, 7, 40, 131], True)) for seed in range(5, 25))
    check_each(problems, "torch", "fp8")
