"""Inputs and comparisons that the tests of the ops share."""

import subprocess
import sys
from pathlib import Path

import torch

import torch_attn_ops
from torch_attn_ops.backends.torch import dropout

from . import oracle

OPS = ("flash", "flash_with_lse", "fp8", "fp8_with_lse", "sage", "sage_with_lse", "sage_out")


def randn(*shapes, device, dtype=torch.float32, grad=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(grad) for shape in shapes]


def qkv(device, q_len=9, k_len=13, dim=64, dtype=torch.bfloat16, **how):
    """Batch 2, with 4 query heads on 2. On a GPU the defaults reach the kernels."""
    return randn((2, 4, q_len, dim), (2, 2, k_len, dim), (2, 2, k_len, dim), device=device, dtype=dtype, **how)


def bounds(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *lengths]).cumsum(0).to(device, dtype)


def relative_error(actual, expected):
    return ((actual.double() - expected).abs().sum() / expected.abs().sum().clamp(min=1e-30)).item()


def with_gradients(attention, inputs, **options):
    """out, lse, and the gradient of a fixed random projection of both for each tensor that requires one."""
    out, lse = attention(*inputs, **options)
    leaves = [x for x in (*inputs, *options.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    weights = randn(out.shape, lse.shape, device=out.device, dtype=torch.bfloat16, seed=1)  # exact in every dtype
    grads = torch.autograd.grad((out, lse), leaves, (weights[0].to(out), weights[1].to(lse)), materialize_grads=True)
    return [out.detach(), lse.detach(), *grads]


def next_dropout_mask(dropout_p, shape, device):
    """The (B, H, Sq, Sk) entries that the next call will keep."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = torch.randint(2**62, (1,), device=device)
    batches = torch.arange(shape[0], device=device)
    return dropout.kept(seed, dropout_p, batches, *(slice(0, size) for size in shape[1:]))


def assert_matches_oracle(inputs, tolerance, kept=None, **options):
    """`flash_with_lse` and its gradients, each within the tolerance of its own largest magnitude, or of 1."""
    actual = with_gradients(torch_attn_ops.flash_with_lse, inputs, **options)
    expected = with_gradients(oracle.attention, inputs, kept=kept, **options)
    assert actual[0].is_contiguous()
    for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        size = max([1, *theirs.nan_to_num(neginf=0).abs().flatten().sort().values[-1:].tolist()])
        torch.testing.assert_close(
            ours.double(), theirs.double(), rtol=0, atol=tolerance * size, msg=lambda text, at=at: f"{at}: {text}"
        )
    return actual


def run_python(program, *arguments):
    """Run a program in a new process, and return what it prints."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
