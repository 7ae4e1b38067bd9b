"""The inside of a trace that is being made functional. This is slow to import, and only lowering needs it."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_functional
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """Its `__torch_dispatch__` sees every op, the higher-order ones too."""

    supports_higher_order_operators = True


def is_composite(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """`op.decompose` would find the stand-in by which export keeps the op whole."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def traced_tensors(values: Any) -> list[Tensor]:
    leaves: list[object] = []
    map_aggregate(values, leaves.append)
    return [x for x in leaves if isinstance(x, FunctionalTensor) and not x.is_sparse]


def present_value(tensor: Tensor) -> Tensor:
    """What stands for the tensor in the functional graph. Each write to it, or to a view of it, makes another."""
    value: Tensor = tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor
    return value


def overwrite(tensor: Any, value: Any) -> None:
    """Like `copy_`, but leaves no op in the graph. That one would guard on whether a number of tiles is 1."""
    tensor.replace_(value.from_functional())
    tensor.commit_update()
    tensor.sync()


def guards_on(values: Any) -> list[Any]:
    """The conditions that the trace of these tensors has put on its symbolic sizes so far, oldest first."""
    return [guard.expr for guard in _shape_env(values).guards]


def without_guards(values: Any) -> AbstractContextManager[None]:
    """Inside it, a branch on a symbolic size goes by the example and adds no condition."""
    context: AbstractContextManager[None] = _shape_env(values).suppress_guards()
    return context


def _shape_env(values: Any) -> Any:
    tensor: Any = traced_tensors(values)[0]
    return tensor.from_functional().fake_mode.shape_env


def launch_on_copies(kernel: Any, programs: int, arguments: dict[str, Any], written: list[str]) -> dict[str, Tensor]:
    """Record a launch that returns new values for the written arguments. Inductor writes them in place where it can.

    `torch.library.wrap_triton` would guess what is written, and takes a mask or a length for it if an address depends
    on one.
    """
    results: dict[str, Tensor] = triton_kernel_wrapper_functional(
        kernel_idx=kernel_side_table.add_kernel(kernel),
        constant_args_idx=kernel_side_table.add_constant_args({}),
        grid=[(programs, 1, 1)],
        tma_descriptor_metadata={},
        kwargs=arguments,
        tensors_to_clone=written,
    )
    return results
