"""What `bench` can time: this library's ops, SDPA's back ends, and other libraries."""

import importlib
import importlib.util
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import explain
from ..dispatch import backward_backend


class Problem(NamedTuple):
    """Tensors laid out (batch, tokens, heads, dim), and the back end that this library's ops are to use."""

    q: Tensor
    k: Tensor
    v: Tensor
    is_causal: bool
    backend: str
    options: Mapping[str, Any] = {}  # as a rule those of reference.attention; for this library's ops only


class Entry(NamedTuple):
    """A contender that is ready to be timed. Only this library's ops have a back end and a precision."""

    call: Callable[[], Any]
    finish: Callable[[Any], Tensor] = lambda out: out  # not timed: from the call's result to a tensor laid out like q
    backend: str | None = None  # of the backward, if the problem has one
    precision: str | None = None


def _ours(name: str, problem: Problem, **options: Any) -> Entry:
    op, tensors = getattr(torch.ops.attn, name), list(problem[:3])
    if name == "sage_out":
        tensors.append(problem.q.new_full((*problem.q.shape[:3], problem.v.shape[3]), torch.nan))
    options |= {"tensor_layout": "NHD", "is_causal": problem.is_causal, "backend": problem.backend, **problem.options}
    if (bounds := options.pop("cu_seqlens", None)) is not None:
        tensors = [tensor[0] for tensor in tensors]
        options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    choice, call = explain(op, *tensors, **options), partial(op, *tensors, **options)

    def reseeded() -> Any:
        _reseed(problem.q.device)
        return call()

    return Entry(
        reseeded if "dropout_p" in options else call,
        lambda out: out if bounds is None else out[None],
        backward_backend(choice, problem.backend) if problem.q.requires_grad else choice.backend,
        choice.precision,
    )


def dropout_seed(device: torch.device) -> Tensor:
    """The seed that every timed call with dropout draws, so that its output can be checked."""
    _reseed(device)
    return torch.randint(2**62, (1,), device=device)


def _reseed(device: torch.device) -> None:
    (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(0)


def _sdpa(backend: SDPBackend | None, problem: Problem) -> Entry:
    _refuse_bottom_right(problem)
    q, k, v = (tensor.transpose(1, 2) for tensor in problem[:3])
    grouped = q.shape[1] != k.shape[1]
    call = partial(scaled_dot_product_attention, q, k, v, is_causal=problem.is_causal, enable_gqa=grouped)
    return Entry(call if backend is None else _pinned(backend, call), lambda out: out.transpose(1, 2))


def _pinned(backend: SDPBackend, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    def pinned() -> Tensor:
        with sdpa_kernel(backend):
            return call()

    # SDPA's error only says that no kernel is available. Its reasons come as warnings, among those of the others.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            pinned()
        except RuntimeError as error:
            notes = [str(warning.message).partition(" (Triggered internally")[0] for warning in caught]
            reasons = [note for note in notes if not note.endswith(("because:", "runtime disabled."))]
            raise ValueError(" ".join(reasons) or str(error)) from error
    return pinned


def _sageattention(problem: Problem) -> Entry:
    _refuse_bottom_right(problem)
    sageattn = importlib.import_module("sageattention").sageattn
    return Entry(partial(sageattn, *problem[:3], tensor_layout="NHD", is_causal=problem.is_causal))


def _flash_attention(module: str, problem: Problem) -> Entry:
    call = partial(importlib.import_module(module).flash_attn_func, *problem[:3], causal=problem.is_causal)
    return Entry(call, lambda result: result[0] if isinstance(result, tuple) else result)  # some versions add lse


def _refuse_bottom_right(problem: Problem) -> None:
    if problem.is_causal and problem.q.shape[1] != problem.k.shape[1]:
        raise ValueError("its causal mask is not aligned bottom-right, and the lengths differ")


Contender = Callable[[Problem], Entry]

SDPA: dict[str, Contender] = {
    "sdpa_cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "sdpa_flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "sdpa_efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "sdpa_math": partial(_sdpa, SDPBackend.MATH),
    "sdpa": partial(_sdpa, None),
}
OURS: dict[str, Contender] = {
    "sage": partial(_ours, "sage"),
    "sage_int8": partial(_ours, "sage", precision="int8"),
    "sage_int8_fp8": partial(_ours, "sage", precision="int8_fp8"),
    "flash": partial(_ours, "flash"),
    "fp8": partial(_ours, "fp8"),
}
OURS_INTO_OUT: dict[str, Contender] = {
    "sage_out": partial(_ours, "sage_out"),
    "sage_out_exact": partial(_ours, "sage_out", precision="exact"),
    "sage_out_int8": partial(_ours, "sage_out", precision="int8"),
    "sage_out_int8_fp8": partial(_ours, "sage_out", precision="int8_fp8"),
}
# Each is named after its module. The three FlashAttentions are versions 2, 3 and 4.
PEERS: dict[str, Contender] = {"sageattention": _sageattention} | {
    module: partial(_flash_attention, module) for module in ("flash_attn", "flash_attn_interface", "flash_attn.cute")
}
CONTENDERS = SDPA | OURS | OURS_INTO_OUT | PEERS


def defaults(device: torch.device) -> list[str]:
    sdpa = ["sdpa_cudnn", "sdpa_flash", "sdpa_efficient"] if device.type == "cuda" else ["sdpa_flash"]
    return [*sdpa, *OURS, *filter(_installed, PEERS)]


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except Exception:  # finding a submodule imports its parent, which has its own row to say what is wrong with it
        return False
