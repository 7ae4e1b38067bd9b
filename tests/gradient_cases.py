"""Problems and tolerances for the gradients that every back end must give."""

import itertools
from functools import partial

import pytest
import torch

from torch_attn_ops.dispatch.choice import backend_named

from . import gradient_oracle
from .cases import DIM, ROUNDING, attend_with_lse, next_kept, random_qkv, relative_l1
from .gradient_oracle import Problem
from .layouts import ragged
from .ops_helpers import randn

both_backwards = pytest.mark.precisions("exact", "fp8")  # a quantized `sage` has the exact one

# An exact element is off by a rounding of each of its terms, of `out` in delta, and of itself: a third of a unit in the
# last place each, as a standard deviation. Among millions, a few reach two units.
ELEMENT_UNITS = 3
# e4m3 moves a score and an entry of dO @ V.T by 4% each. A row with one term shows both whole.
FP8_L1, FP8_ROW = 0.12, 0.35
FEW_ROWS = 16  # fewer do not average out


def pose(inputs, *, through_lse=True, wanted=None, seed=0, **options):
    """A problem with normal incoming gradients. By default it wants those of q, k, v and any sinks."""
    q, _, v = inputs
    problem = Problem(list(inputs), options, q, None, wanted or ("q", "k", "v", *["sinks"] * ("sinks" in options)))
    rows = problem.heads_first(q).shape[4 - q.ndim : 3]
    grad_out, grad_lse = randn((*q.shape[:-1], v.shape[-1]), rows, device=q.device, seed=seed + 1000)
    # An entry of dO @ V.T has the size sqrt(Dv), which would drown a smaller gradient of lse.
    grad_lse *= v.shape[-1] ** 0.5 / 2
    return problem._replace(grad_out=grad_out.to(q.dtype), grad_lse=grad_lse if through_lse else None)


def dense(device, q_len, k_len, dim=DIM, *, value_dim=None, sizes=(1, 1, 1), dtype=torch.bfloat16, seed=0, **options):
    """A problem on normal inputs. `sizes` is (B, H, Hkv)."""
    how = dict(zip(("batch", "heads", "kv_heads"), sizes, strict=True))
    inputs = random_qkv(device, q_len, k_len, dim, value_dim=value_dim, dtype=dtype, seed=seed, **how)
    if options.get("tensor_layout") == "NHD":
        inputs = [x.transpose(1, 2).contiguous() for x in inputs]
    return pose(inputs, seed=seed, **options)


def packed(device, q_lens, k_lens, heads=1, form="packed", **options):
    inputs, lengths, _ = ragged(device, form, q_lens, k_lens, heads)
    return pose(inputs, **lengths, **options)


def lengths_for(device):
    """Several tiles each way on a GPU, and few for the interpreter. Neither is a multiple of 16."""
    return (203, 333) if device.type == "cuda" else (37, 70)


def watch_backward(monkeypatch, backend, serve):
    """Calls `serve(backward, call, device, tensors, results, gradients)` in place of the back end's own function."""
    module = backend_named(backend)
    monkeypatch.setattr(module, "backward", partial(serve, module.backward))


def with_options(problem, **options):
    return problem._replace(options=problem.options | options)


def solve(problem, backend, precision="exact"):
    """The product's gradients by name. Dropout's mask is the same every time."""
    torch.manual_seed(0)
    return gradient_oracle.differentiate(attend_with_lse, problem, backend=backend, precision=precision)


def kept_by(problem):
    torch.manual_seed(0)
    return next_kept(*problem.inputs[:2], **problem.options)


def truth(problem):
    return gradient_oracle.gradients(problem, kept_by(problem))


def errors(problem, backend, precision="exact"):
    """Each gradient's relative L1 error, with no floor."""
    got = solve(problem, backend, precision)
    return {name: relative_l1(got[name], want) for name, want in truth(problem).items()}


def check_gradients(problem, backend, precision="exact"):
    got = solve(problem, backend, precision)
    assert_right_gradients(got, problem, precision)
    return got


def check_each(problems, backend, precision="exact"):
    """Checks all the named problems before it fails, since which of them are wrong says much about why."""
    reports = {name: report(solve(problem, backend, precision), problem, precision) for name, problem in problems}
    failed = [name for name, text in reports.items() if text]
    assert reports
    if failed:
        details = "\n".join(f"{name}: {reports[name]}" for name in failed[:4])
        pytest.fail(f"{len(failed)} of {len(reports)} are wrong: {failed}\n{details}", pytrace=False)


def assert_right_gradients(got, problem, precision="exact"):
    text = report(got, problem, precision)
    assert not text, text


def report(got, problem, precision):
    """What is wrong with the gradients, or nothing."""
    kept, dtype = kept_by(problem), problem.inputs[0].dtype
    want, terms = gradient_oracle.gradients(problem, kept), gradient_oracle.term_sizes(problem, kept)
    naive = {} if precision == "fp8" else gradient_oracle.gradients(problem, kept, dtype)
    if not all(x.isfinite().all() for x in naive.values()):  # its scores overflowed 16 bits
        naive = gradient_oracle.gradients(problem, kept, torch.float32)
    lines, right = [], []
    for name in problem.wanted:
        given = problem.tensors[name]
        assert (got[name].shape, got[name].dtype) == (given.shape, given.dtype), name
        shaped = [_by_rows(problem, name, x[name].double()) for x in (got, want, terms, naive) if x]
        coarser = max(dtype, given.dtype, key=ROUNDING.get)
        if found := list(_faults(coarser, *shaped)):
            lines += [f"d{name}: {fault}" for fault in found]
        else:
            right.append(f"d{name}")
    return "\n  ".join([f"{precision}, {_describe(problem)}", *lines, f"right: {right}"]) if lines else ""


def _faults(dtype, got, want, terms, naive=None):
    """All are (B, H, rows, channels). With no `naive` the limits are FP8's."""
    if not want.numel():
        return
    assert torch.stack([want, terms]).isfinite().all(), "the oracle is not finite"
    if not got.isfinite().all():
        yield f"{int(got.isnan().sum())} NaN and {int(got.isinf().sum())} inf {locate(~got.isfinite())}"
        got = got.where(got.isfinite(), want)
    if (stray := (got != 0) & (terms == 0).all(-1, keepdim=True)).any():
        yield f"up to {got[stray].abs().max():.3g} in rows that have no terms, {locate(stray)}"

    error, size, unit = (got - want).abs(), terms.hypot(want), ROUNDING[dtype]
    # Small weights underflow as operands, and small gradients as they are stored.
    subnormal = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    underflow = subnormal + unit * size.max() / 64

    # Normal inputs give 0.7 of the terms' size, so the second choice is taken only where the terms cancel.
    whole, limit = max(want.abs().sum(), terms.sum() / 2), unit if naive is not None else FP8_L1
    if error.sum() > limit * whole + subnormal * error.numel() and terms.any(-1).sum() >= FEW_ROWS:
        slope = (got * want).sum() / want.square().sum()
        yield f"relative L1 {error.sum() / whole:.3g} is over {limit:.3g}; the best fit is {slope:.4f} times the truth"

    if naive is None:
        local, size = (x.square().mean(-1, keepdim=True).sqrt() for x in (error, size))
        allowed = FP8_ROW * size + underflow
        wrong = (local > allowed) & (error > allowed)
    else:
        local, allowed = error, ELEMENT_UNITS * unit * size + underflow
        wrong = local > allowed
        theirs = (naive - want).abs().max()
        if error.max() > (most := 3 * theirs + unit * size.max() + subnormal):
            yield f"largest error {error.max():.3g} is over {most:.3g}, naive's {theirs:.3g}, {locate(error > most)}"
    if wrong.any():
        worst = tuple(int(at) for at in torch.unravel_index((error / allowed * wrong).argmax(), wrong.shape))
        yield (
            f"up to {(local / allowed).max():.3g} times the rounding allowed, {locate(wrong)}; "
            f"{int((got[wrong] == 0).sum())} of those are 0; at {worst} it is {got[worst]:.5g}, not {want[worst]:.5g}"
        )


def assert_same_gradients(got, want, problem, note=""):
    """Bit for bit."""
    lines = []
    for name in want:
        ours, theirs = (_by_rows(problem, name, x[name]) for x in (got, want))
        if (differs := ours != theirs).any():
            gap = (ours.double() - theirs.double())[differs].abs().max()
            lines.append(f"d{name}: differs by up to {gap:.3g} {locate(differs)}")
    assert not lines, "\n  ".join([f"{note} {_describe(problem)}", *lines])


def _by_rows(problem, name, x):
    return problem.heads_first(x) if name in ("q", "k", "v") else x[(None,) * (4 - x.ndim)]


def locate(wrong):
    """Where a (B, H, rows, channels) tensor is true."""
    spans = []
    for axis, name in enumerate(("batch", "heads", "rows", "channels")):
        found = wrong.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0].tolist()
        runs = [[at for _, at in run] for _, run in itertools.groupby(enumerate(found), lambda x: x[1] - x[0])]
        texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
        spans.append(f"{name} {','.join(texts if len(texts) < 14 else [*texts[:10], '...', *texts[-3:]])}")
    return f"in {int(wrong.sum())} of {'x'.join(map(str, wrong.shape))} ({'; '.join(spans)})"


def _describe(problem):
    def brief(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.tolist() if x.dtype in (torch.int32, torch.int64) and len(x) < 13 else f"{x.dtype}{list(x.shape)}"

    given = problem.tensors | {"grad_lse": problem.grad_lse}
    return ", ".join(f"{name}={brief(x)}" for name, x in given.items()).replace("torch.", "")
