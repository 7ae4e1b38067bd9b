"""What an op's own Autograd kernel needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

below_autograd: Callable[[], Any] = torch._C._AutoDispatchBelowAutograd
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad


def in_forward_ad() -> bool:
    """Whether dual tensors can exist just now."""
    return forward_ad._current_level >= 0


class Formula(torch.autograd.function._SingleLevelFunction):
    """A gradient that an op's Autograd kernel records. Its forward calls the op under `recording`.

    `torch.func` runs that kernel once for each of its levels, as it does for PyTorch's own ops. `Function.apply` would
    try to walk the levels itself, and fail.
    """

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return super().apply(*args)  # type: ignore[misc]
        with enable_single_level_autograd_function():
            return super().apply(*args)  # type: ignore[misc]


def recording() -> Any:
    """Skips this level's autograd. A Function turns both modes off, and the levels below would see that too."""
    return _for_lower_levels() if torch._C._are_functorch_transforms_active() else below_autograd()


@contextlib.contextmanager
def _for_lower_levels() -> Iterator[None]:
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), below_autograd():
        yield
