"""Ties each test to the interfaces that it covers, and traces functions as the compiler does."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

RESTS_ON = {}  # for each name that `private/` offers, the interfaces behind it


def covers(*names, on):
    RESTS_ON.update(dict.fromkeys(names, on))

    def decorate(test):
        @functools.wraps(test)
        def blaming(**fixtures):
            try:
                test(**fixtures)
            except (Exception, pytest.fail.Exception) as error:
                where = f"with torch {torch.__version__} and Python {sys.version.split()[0]}"
                raise AssertionError(f"{', '.join(names)} no longer works {where}. It rests on: {on}") from error

        return blaming

    return decorate


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def compiled(function, **how):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "eager", "fullgraph": True, **how})


def traced(function, *inputs):
    """The graph of a function, with symbolic sizes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="symbolic")(*inputs)


def functionalized(function, *inputs):
    """Its result, from a trace like the compiler's: on functional tensors, with symbolic sizes."""
    from functorch.compile import aot_function, nop

    return aot_function(function, nop, dynamic=True)(*inputs)
