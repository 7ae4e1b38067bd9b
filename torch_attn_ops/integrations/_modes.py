"""The base of the modes that step in on a model's attention calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..ops import private
from ._route import attend
from ._sdpa_arguments import translate

SDPA = functional.scaled_dot_product_attention
_MULTI_HEAD = functional.multi_head_attention_forward
_multi_head = private.without_torch_function_check(_MULTI_HEAD)


class AttentionMode(TorchFunctionMode):
    """PyTorch turns a mode off while the mode handles a call. These turn themselves on again, to see what is inside.

    They keep the base's `__enter__` and `__exit__`, without which Dynamo could not break a graph under them.
    """

    def __init__(self) -> None:
        _follow_into_recomputation()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _MULTI_HEAD:
            with self:
                return _multi_head(*args, **(kwargs or {}))
        if func is SDPA:
            return self.sdpa(args, kwargs or {})
        return self.other(func, args, kwargs or {})

    def sdpa(self, args: Any, kwargs: dict[str, Any]) -> Any:
        for mode in private.function_modes()[::-1]:
            if isinstance(mode, Override):
                with self:
                    return mode.sdpa(args, kwargs)
        return self.other(SDPA, args, kwargs)

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class Override(AttentionMode):
    def __init__(self, op: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.op, self.options = op, options

    def sdpa(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        inputs, options, finish = translate(*args, **kwargs)
        return finish(attend(self.op, *inputs, **options, **self.options))


def _follow_into_recomputation() -> None:
    pass
