"""Measures each attention call as a model makes it, and keeps only numbers."""

import inspect
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..dispatch import Choice
from ._measuring import op_for, relative_l1, time_calls
from ._modes import SDPA, AttentionMode, comes_quantized, op_name
from ._report import Report, Row, Shape
from ._sdpa_arguments import translate

Calls = dict[str, Callable[[], Any]]

_ROUNDS, _SECONDS = 3, 0.02  # for each precision of each distinct call


class Running(threading.local):
    """The names of the modules that this thread is inside, outermost first."""

    def __init__(self) -> None:
        self.names: list[str] = []


class Recorder(AttentionMode):
    changes_results = False
    needs_unquantized_inputs = True

    def __init__(self, report: Report, running: Running) -> None:
        super().__init__()
        self._report, self._running = report, running
        self._times: dict[Hashable, dict[str, float]] = {}

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is SDPA and self._running.names:
            out = func(*args, **kwargs)  # first, so that a bad call gets SDPA's own error
            self._report.rows.append(self._sdpa_row(args, kwargs))
            return out
        if (name := op_name(func)) and self._running.names:
            self._report.rows.append(self._op_row(name, args, kwargs))  # first, since the call may write over q
        return func(*args, **kwargs)

    @torch.no_grad()
    def _sdpa_row(self, args: Any, kwargs: dict[str, Any]) -> Row:
        try:
            inputs, options, _ = translate(*args, **kwargs)
            ops.explain(ops.flash, *inputs, **options)
        except (TypeError, ValueError) as error:
            return Row(self._running.names[-1], None, "sdpa", refusals={"exact": str(error)})
        return self._compare("sdpa", inputs, options, {"sdpa": partial(SDPA, *args, **kwargs)})

    def _op_row(self, name: str, args: Any, kwargs: dict[str, Any]) -> Row:
        given = inspect.signature(getattr(ops, name)).bind(*args, **kwargs).arguments
        options = {option: value for option, value in given.items() if value is not None and option != "out"}
        function = getattr(ops, name.removesuffix("_out"))
        choice = ops.explain(function, **options)
        if not name.startswith("kvcache") and not comes_quantized(name, options["q"]):
            inputs = [options.pop(role) for role in "qkv"]
            options.pop("precision", None)
            return self._compare(choice.precision, inputs, options, {})
        # These have one precision. A cache's new tokens go to the same slots however often the call is made.
        ran = choice.precision
        seconds = _time({ran: partial(function, **options)}, choice.call.device)
        return Row(self._running.names[-1], _shape(choice), ran, None, {ran: choice.backend}, seconds)

    @torch.no_grad()  # so that `explain` names the back ends that are timed
    def _compare(self, ran: str, inputs: Iterable[Tensor], options: dict[str, Any], others: Calls) -> Row:
        auto = ops.explain(ops.sage, *inputs, **options)
        calls: Calls = {}
        backends, refusals = {}, {}
        for precision in dict.fromkeys([*self._report.precisions, auto.precision]):
            op, pinned = op_for(precision)
            try:
                backends[precision] = ops.explain(op, *inputs, **options, **pinned).backend
                calls[precision] = partial(op, *inputs, **options, **pinned)
            except ValueError as error:
                refusals[precision] = str(error)
        device = auto.call.device
        exact = _aside(calls["exact"], device)
        errors = {name: relative_l1(_aside(call, device), exact) for name, call in calls.items() if name != "exact"}
        del exact
        key = auto.call.dtype, *others, *[(x.shape, x.stride(), x.dtype, x.device) for x in inputs], _key(options)
        if key not in self._times:
            self._times[key] = _time(others | calls, device)
        seconds, errors = dict(self._times[key]), {"exact": 0.0, **errors}
        return Row(self._running.names[-1], _shape(auto), ran, auto.precision, backends, seconds, errors, refusals)


def _aside(call: Callable[[], Any], device: torch.device) -> Any:
    """Leaves autograd and the generators alone, so every precision also gets the same dropout."""
    on_cpu = device.type == "cpu"
    with (
        torch.no_grad(),
        torch.random.fork_rng([] if on_cpu else [device], device_type=device.type),
        torch.accelerator.device_index(None if on_cpu else device.index),
    ):
        return call()


def _time(calls: Calls, device: torch.device) -> dict[str, float]:
    seconds: dict[str, float] = _aside(partial(time_calls, calls, device, rounds=_ROUNDS, seconds=_SECONDS), device)
    return seconds


def _key(options: dict[str, Any]) -> Hashable:
    """Time depends on what masks and lengths hold, so calls share a timing only if they share those tensors."""

    def part(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return weakref.ref(value.untyped_storage()), value.storage_offset(), value.shape, value.stride()
        return repr(value)

    return tuple((name, part(value)) for name, value in options.items())


def _shape(choice: Choice[Any]) -> Shape:
    return Shape(*(getattr(choice.call, name) for name in Shape._fields))
