"""The private PyTorch interfaces that only lowering needs. They are slow to import, so `ops.private` lacks them."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_functional
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..ops.private import keep_offsets_in_inductor, trace_long_products


def is_composite(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd))


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """`op.decompose` would find the stand-in by which export keeps the op whole."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def traced_tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, FunctionalTensor) and not x.is_sparse]


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def present_value(tensor: Tensor) -> Tensor:
    """What stands for the tensor in the functional graph. Each write to it, or to a view of it, makes another."""
    value: Tensor = tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor
    return value


def shape_env_of(values: Any) -> Any:
    """What keeps the guards on these tensors' symbolic sizes."""
    tensor: Any = traced_tensors(values)[0]
    return tensor.from_functional().fake_mode.shape_env


def assert_when_run(condition: Any, message: str) -> None:
    with condition.node.shape_env.suppress_guards():
        torch.ops.aten._assert_scalar.default(condition, message)


def overwrite(tensor: Any, value: Any) -> None:
    """Like `copy_`, but leaves no op in the graph. That one would guard on whether a number of tiles is 1."""
    tensor.replace_(value.from_functional())
    tensor.commit_update()
    tensor.sync()


def keep_offsets() -> None:
    keep_offsets_in_inductor()
    trace_long_products()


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
