"""What each precision does to each attention layer of your own model, and a way to keep chosen layers exact."""

import contextlib
import difflib
import fnmatch
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from ..meta.call import PRECISIONS
from ..private.modes import run_under
from ._modes import Exact, is_kept_exact
from ._recorder import Recorder, Running
from ._report import Report, Row, Shape

__all__ = ["Kept", "Report", "Row", "Shape", "keep_exact", "report"]


class _Eagerly:
    """The compiler's stance belongs to the process, so the first report to begin sets it and the last resets it."""

    def __init__(self) -> None:
        self._lock, self._reports, self._stance = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reports:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._reports += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reports -= 1
            if not self._reports:
                self._stance.close()


_EAGERLY = _Eagerly()


@contextlib.contextmanager
def report(model: Module, precisions: Iterable[str] = PRECISIONS) -> Iterator[Report]:
    """Measures every attention call that the model's modules make in this context, on this thread.

    It sees calls of PyTorch's SDPA and of these ops, and leaves their results as they are. Meanwhile compiled code runs
    eagerly, in every thread.

    Args:
        precisions: those to try, besides "exact" and the one that "auto" chooses.
    """
    _check_model(model)
    result, running = Report(tuple(dict.fromkeys(["exact", *_listed(precisions)]))), Running()
    for precision in result.precisions:
        if precision not in PRECISIONS:
            raise ValueError(f"precisions holds {precision!r}; each must be one of {PRECISIONS}")

    def enter(name: str, *_: object) -> None:
        running.names.append(name)

    def leave(name: str, *_: object) -> None:
        if running.names[-1:] == [name]:  # a global hook may have raised before `enter`
            running.names.pop()

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(functools.partial(enter, name), prepend=True))
                stack.enter_context(module.register_forward_hook(functools.partial(leave, name), always_call=True))
        with _EAGERLY, Recorder(result, running):
            yield result


@dataclass
class _Switch:
    """`remove` cannot take a forward out from under another wrapper, so it turns it off too."""

    is_on: bool = True


class Kept:
    """What `keep_exact` returns. `remove()` undoes it, and so does the end of a `with` on it."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._modules, self._switch = list(dict.fromkeys(modules)), _Switch()
        for module in self._modules:
            # Not hooks, because a compiled function does not notice new ones.
            own = vars(module).get("forward")
            forward = functools.partial(_run_exactly, self._switch, Exact(), own is not None, module.forward)
            vars(module)["forward"] = functools.update_wrapper(forward, module.forward, updated=())

    def remove(self) -> None:
        self._switch.is_on = False
        for module in self._modules:
            while getattr(forward := vars(module).get("forward"), "func", None) is _run_exactly:
                switch, _, was_own, inner = forward.args  # type: ignore[union-attr]
                if switch.is_on:
                    break
                del module.forward
                if was_own:
                    vars(module)["forward"] = inner

    def __enter__(self) -> "Kept":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def keep_exact(model: Module, names: str | Iterable[str]) -> Kept:
    """From now on these ops are exact inside the named modules' `forward`, whatever precision they are asked for.

    Args:
        names: as in `model.named_modules()`, or patterns such as "blocks.[0-3].attn" and "*.cross_attn".
            One that matches nothing raises, and the model is then left as it was.
    """
    _check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    matches = [match for name in _listed(names) for match in _matching(name, modules)]
    return Kept(runnable for match in matches for runnable in _runnable(modules[match]))


def _run_exactly(
    switch: _Switch, mode: Exact, was_own: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not switch.is_on or is_kept_exact():
        return forward(*args, **kwargs)
    return run_under(mode, forward, *args, **kwargs)


def _matching(pattern: str, modules: dict[str, Module]) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"names holds a {type(pattern).__name__}; it must hold modules' names, or patterns")
    matches = [pattern] if pattern in modules else [name for name in modules if fnmatch.fnmatchcase(name, pattern)]
    if not matches:
        nearest = difflib.get_close_matches(pattern, modules, cutoff=0)
        raise ValueError(f"{pattern!r} matches none of the model's modules; the nearest names are {nearest}")
    return matches


def _runnable(module: Module) -> list[Module]:
    """A container such as ModuleList is never called, so it stands for its members."""
    if getattr(module.forward, "__func__", None) is not Module.forward:
        return [module]
    return [runnable for child in module.children() for runnable in _runnable(child)]


def _listed(words: str | Iterable[str]) -> Iterable[str]:
    return [words] if isinstance(words, str) else words


def _check_model(model: Module) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module, such as a pipeline's unet")
