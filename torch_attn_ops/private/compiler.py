"""Dynamo, the partitioner and Inductor. Importing this imports none of them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.compiler.config

T = TypeVar("T")

PARTITIONERS = "torch._functorch.partitioners"  # the module that `count_as_costly` takes


def hide_from_dynamo(kernel: Callable[..., Any]) -> None:
    """Keep Dynamo out of a kernel and all that it calls, when the op runs eagerly inside a compiled function.

    `torch.compiler.disable` does the same, but imports Dynamo, which takes seconds, and costs time on every call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))


def run_while_tracing(function: Callable[[], T]) -> Callable[[], T]:
    """Dynamo then calls the function and does not trace it. `assume_constant_result` does this, but imports Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def count_as_costly(ops: Iterable[Any], partitioners: Any) -> None:
    """List ops beside SDPA in the partitioner's module. Under a memory budget it redoes others as if for free."""
    default = partitioners.get_default_op_list

    def with_ours() -> Any:
        kinds = default()
        kinds.compute_intensive_ops.update(op.overloadpacket for op in ops)
        return kinds

    partitioners.get_default_op_list = with_ours


def tag_compile_caches(tag: str) -> None:
    """Add to what Inductor's disk cache hashes, or it would go on running an older release's composites.

    A tag that this thread's key has already is not added again.
    """
    config: Any = torch.compiler.config
    if f"+{tag}+" in f"{config.cache_key_tag}+":
        return
    config.cache_key_tag += f"+{tag}"
    # In newer releases of torch that assignment reaches this thread only.
    config._config["cache_key_tag"].env_value_default = config.cache_key_tag


def keep_offsets_in_inductor() -> None:
    """Teach Inductor a view's symbolic storage offset, which it otherwise drops when an op writes to that view.

    See https://github.com/pytorch/pytorch/issues/198068. This imports Inductor: call it only while tracing.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def traced_offset(view: object) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    op = torch.ops.aten.sym_storage_offset.default
    if op not in lowering.lowerings:
        lowering.register_lowering(op, type_promotion_kind=None)(traced_offset)
