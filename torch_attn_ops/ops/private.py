"""Every private PyTorch interface that the ops rely on."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from ..meta.overlap import Footprint
from ..meta.symbols import surely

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


def _keys(*names: str) -> torch._C.DispatchKeySet:
    return functools.reduce(operator.or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, n)) for n in names))


_PLAIN = {_keys(*keys).raw_repr() for kind in ("CPU", "CUDA") for keys in ([kind], [kind, f"Autograd{kind}"])}
_ABOVE_AUTOGRAD = {_keys(kind, f"Autograd{kind}").raw_repr() for kind in ("CPU", "CUDA")}


def is_plain(keys: torch._C.DispatchKeySet) -> bool:
    """Whether only autograd lies between a call and its device: no tracer, mode, transform or tensor subclass."""
    return keys.raw_repr() in _PLAIN


def is_at_autograd(keys: torch._C.DispatchKeySet) -> bool:
    """Whether a call is plain, and the next kernel of an op that it calls would be that op's Autograd kernel."""
    return keys.raw_repr() in _ABOVE_AUTOGRAD


def without_key(key: str) -> Callable[[], Any]:
    """Makes context managers under which the dispatcher skips a key."""
    keys = _keys(key)
    return lambda: torch._C._ExcludeDispatchKeyGuard(keys)


def check_types(op: Any, *args: Any, **kwargs: Any) -> None:
    """Raise the dispatcher's own error unless the arguments fit the op's schema."""
    torch._C._check_schema_allow_fake_script_object(op._schema, *args, **kwargs)


def hide_from_dynamo(kernel: Callable[..., Any]) -> None:
    """Keep Dynamo out of a kernel and all that it calls, when the op runs eagerly inside a compiled function.

    `torch.compiler.disable` does the same, but imports Dynamo, which takes seconds, and costs time on every call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))


def tag_compile_caches(tag: str) -> None:
    """Add to what Inductor's disk cache hashes, or it would go on running an older release's composites."""
    config: Any = torch.compiler.config
    config.cache_key_tag += f"+{tag}"
    # In newer releases of torch that assignment reaches this thread only.
    config._config["cache_key_tag"].env_value_default = config.cache_key_tag


def footprint(tensor: Tensor) -> Footprint:
    return Footprint(0, tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride())


def traced_footprint(tensor: Tensor) -> Footprint:
    """Where a tensor lies in its storage, for the example that is being traced. Adds no guard.

    One whose sizes depend on data counts as empty, which leaves its check to the real op.
    """
    numbers: list[Any] = [tensor.storage_offset(), *tensor.shape, *tensor.stride()]
    offset, *rest = numbers = [n.node.hint if isinstance(n, torch.SymInt) else n for n in numbers]
    if None in numbers:
        return Footprint(0, 0, tensor.itemsize, (0,), (1,))
    shape, strides = tuple(rest[: tensor.ndim]), tuple(rest[tensor.ndim :])
    return Footprint(tensor.untyped_storage()._cdata, offset * tensor.itemsize, tensor.itemsize, shape, strides)


def export_as_general(size: int | torch.SymInt) -> None:
    """Let export treat a derived size as it treats an input's: traced as if it were not 1, and run at 1 too.

    Otherwise it asks whether each tensor of that size is contiguous, and keeps the example's answer as a guard.
    """
    if isinstance(size, torch.SymInt) and torch.compiler.is_exporting():
        general: Any = size != 1
        if general.node.expr.free_symbols:
            sizes = general.node.shape_env
            sizes.axioms.update(sizes.get_implications(general.node.expr))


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


def functional_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one was made a view of inside the graph that is being made functional, if any."""
    if not isinstance(tensor, FunctionalTensor):
        return None
    base: Tensor | None = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return base


def offset_base(tensor: Tensor) -> Tensor | None:
    """`functional_base`, if that may have a storage offset too. PyTorch then misplaces an op's writes to the view."""
    base = functional_base(tensor)
    return None if base is None or surely(base.storage_offset() == 0) else base


def hides_its_base(tensor: Tensor) -> bool:
    """Whether the graph that is being made functional made this view in a way that `functional_base` cannot follow.

    Those are a change of dtype, and detaching what is a view already.
    """
    if not isinstance(tensor, FunctionalTensor):
        return False

    def steps(view: Any) -> list[str]:
        return [type(step).__name__ for step in torch._C._functionalization.get_view_meta_sequence(view.elem)]

    base = functional_base(tensor)
    unknown = [step for step in steps(tensor if base is None else base) if not step.startswith(("detach", "alias"))]
    return bool(unknown) or any(step.startswith("view_dtype") for step in steps(tensor))


def jagged_like(nested: Any, values: Tensor) -> Tensor:
    """A jagged tensor with another's sequences. Its known bounds on their lengths decide how far it is padded."""
    return torch.nested.nested_tensor_from_jagged(
        values, nested.offsets(), nested.lengths(), 1, nested._maybe_min_seqlen, nested._maybe_max_seqlen
    )


def group_named(name: Any) -> Any:
    """The process group that has this `group_name`, which is how an op's schema holds one."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def count_as_costly(ops: Iterable[Any], partitioners: Any) -> None:
    """List ops beside SDPA in the partitioner's module. Under a memory budget it redoes others as if for free."""
    default = partitioners.get_default_op_list

    def with_ours() -> Any:
        kinds = default()
        kinds.compute_intensive_ops.update(op.overloadpacket for op in ops)
        return kinds

    partitioners.get_default_op_list = with_ours
