"""The call that gives each precision."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import fp8, sage


def op_for(precision: str) -> tuple[Callable[..., Tensor], dict[str, Any]]:
    """The function, and the options that it needs."""
    return (fp8, {}) if precision == "fp8" else (sage, {"precision": precision})
