"""Symbolic sizes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Takes a condition on sizes that depend on data to be true, and has the traced program check it.
assume: Callable[..., None] = torch._check


def hint(value: Any) -> Any:
    """A symbolic value for the inputs that are being traced, or None if it depends on data. Adds no guard."""
    return value.node.hint


def assert_when_run(condition: Any, message: str) -> None:
    with condition.node.shape_env.suppress_guards():
        torch.ops.aten._assert_scalar.default(condition, message)


def export_as_general(size: int | torch.SymInt) -> None:
    """Let export treat a derived size as it treats an input's: traced as if it were not 1, and run at 1 too.

    Otherwise it asks whether each tensor of that size is contiguous, and keeps the example's answer as a guard.
    """
    if isinstance(size, torch.SymInt) and torch.compiler.is_exporting():
        general: Any = size != 1
        if general.node.expr.free_symbols:
            sizes = general.node.shape_env
            sizes.axioms.update(sizes.get_implications(general.node.expr))


@functools.cache
def trace_long_products() -> None:
    """Let the tracer rebuild a product of three or more symbolic sizes, which it would pass to one binary `mul`.

    It has to for the strides of two inputs that interleave in one buffer, if one is written. Only for tracing.
    """
    import sympy  # type: ignore[import-untyped]
    from torch.fx.experimental import proxy_tensor

    build = proxy_tensor._build_proxy_for_sym_expr

    def in_pairs(tracer: Any, expr: Any, out: Any = None) -> Any:
        if isinstance(expr, sympy.Mul) and len(expr.args) > 2 and expr not in tracer.sympy_expr_tracker:
            expr = sympy.Mul(*expr.as_two_terms(), evaluate=False)
        return build(tracer, expr, out)

    proxy_tensor._build_proxy_for_sym_expr = in_pairs
