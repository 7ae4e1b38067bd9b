"""The torch function modes that step in on a model's attention calls."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..ops.public import PUBLIC
from ..private.compiler import hide_from_dynamo, run_while_tracing
from ..private.dispatcher import OP_TYPES
from ..private.modes import function_modes, run_under, traceable_under, without_torch_function_check, wrap_recomputation
from ._route import attend
from ._sdpa_arguments import translate

SDPA = functional.scaled_dot_product_attention
_MULTI_HEAD = functional.multi_head_attention_forward
_multi_head = without_torch_function_check(_MULTI_HEAD)
_fast_path_setting = torch.backends.mha.get_fastpath_enabled
_NAMES = {
    op: public.function.__name__
    for op, public in PUBLIC.items()
    if public.function.__name__.startswith(("sage", "flash", "fp8", "kvcache"))
}


class AttentionMode(TorchFunctionMode):
    """PyTorch turns a mode off while the mode handles a call. These turn themselves on again, to see what is inside.

    They keep the base's `__enter__` and `__exit__`, without which Dynamo could not break a graph under them.
    """

    changes_results = True

    def __init__(self) -> None:
        _prepare_torch()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            return self.sdpa(args, kwargs)
        if func is _MULTI_HEAD:
            return run_under(self, _multi_head, *args, **kwargs)
        if is_dynamo_compiling():
            func, args = traceable_under(self, func, args)
        return self.other(func, args, kwargs)

    def sdpa(self, args: Any, kwargs: dict[str, Any]) -> Any:
        for mode in active_modes()[::-1]:
            if isinstance(mode, Override):
                return run_under(self, mode.sdpa, args, kwargs)
        return self.other(SDPA, args, kwargs)

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class Override(AttentionMode):
    def __init__(self, op: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.op, self.options = op, options

    def sdpa(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        (q, k, v), options, finish = translate(*args, **kwargs)
        return finish(attend(self.op, q, k, v, **options, **self.options))


class Exact(AttentionMode):
    """Makes the quantized ops exact."""

    needs_unquantized_inputs = True

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is SDPA and is_dynamo_compiling() and _has_untraced_modes():
            return torch.ops.aten.scaled_dot_product_attention(*args, **kwargs)  # which an override leaves alone
        name = op_name(func)
        if name in ("sage", "sage_with_lse", "sage_out"):
            return func(*args, **{**kwargs, "precision": "exact"})
        if name is not None and comes_quantized(name, args[0] if args else kwargs["q"]):
            raise ValueError(f"{name} is called in a layer that is kept exact, but its inputs are quantized already")
        if name in ("fp8", "fp8_with_lse"):
            func = torch.ops.attn.flash if name == "fp8" else torch.ops.attn.flash_with_lse
            kwargs = {option: value for option, value in kwargs.items() if value is not None}  # flash has no descales
        return func(*args, **kwargs)


def op_name(func: Any) -> str | None:
    """Which of our attention ops this is, if any."""
    return _NAMES.get(func) if isinstance(func, OP_TYPES) else None


def comes_quantized(name: str, q: Tensor) -> bool:
    return name.startswith("sage_staged") or (name.startswith("fp8") and q.dtype == torch.float8_e4m3fn)


def active_modes() -> list[AttentionMode]:
    return [mode for mode in function_modes() if isinstance(mode, AttentionMode)]


def is_kept_exact() -> bool:
    return any(isinstance(mode, Exact) for mode in active_modes())


@run_while_tracing
def _has_untraced_modes() -> bool:
    """Strict export in newer releases of torch hides outer modes from Dynamo, and then runs its graph under them."""
    return bool(active_modes())


@run_while_tracing
def _prepare_torch() -> None:
    """Two parts of PyTorch lose sight of modes. Outside ours, both go on as before."""
    if torch.backends.mha.get_fastpath_enabled is not _allows_fast_path:
        torch.backends.mha.get_fastpath_enabled = _allows_fast_path
        wrap_recomputation(_under_present_modes)


def _allows_fast_path() -> bool:
    """`torch.nn`'s fused transformer kernels call no SDPA. They give way to a mode, but not under Dynamo."""
    if not torch.jit.is_scripting():  # noqa: SIM102, TorchScript skips the body only in this form
        if active_modes() or _has_untraced_modes():
            return False
    return _fast_path_setting()


def _under_present_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """A backward runs with every mode off, even inside their `with`."""
    modes = [mode for mode in active_modes() if mode.changes_results]

    def recompute(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            return function(*args)

    return recompute if modes else function


# Where Dynamo leaves a model's code to Python, it would compile this for every torch function that the code calls.
hide_from_dynamo(AttentionMode.__torch_function__)
