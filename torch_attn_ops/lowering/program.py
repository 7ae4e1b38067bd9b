"""Traces a program again, with each inner op opened up and each of its launches recorded in the graph."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from .. import dispatch
from ..backends.triton.availability import device_fault
from ..backends.triton.standalone import Standalone
from ..meta.symbols import RECORDER, example, setting, surely
from ..private.compiler import keep_offsets_in_inductor
from ..private.lowering import (
    DispatchMode,
    guards_on,
    is_composite,
    launch_on_copies,
    overwrite,
    present_value,
    run_composite,
    traced_tensors,
    without_guards,
)
from ..private.sizes import export_as_general, trace_long_products
from ..private.tensors import storage_of
from .calls import LOWERED

_ALLOCATIONS = torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default


class _Lowering(DispatchMode):
    """Sees each op before the program is made functional.

    Kernels get whole buffers and offsets, never views. A view that was written would be copied back into its buffer,
    and for a KV cache that would cost more than the attention.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: dict[int, Tensor] = {}  # by storage: the first tensor that was seen with it
        # By id, the values whose strides are the same in every trace: inputs, allocations, and the kernels' results.
        self._settled: dict[int, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note((args, kwargs), settled=True)
        if op in _ALLOCATIONS and RECORDER.get():
            for size in args[-1]:
                export_as_general(size)
        if op in LOWERED:
            results = self._lower(op, args)
        elif _is_ours(op) and is_composite(op):
            with self:
                results = run_composite(op, *args, **(kwargs or {}))
        else:
            results = op(*args, **(kwargs or {}))
        self._note(results, settled=op in _ALLOCATIONS)
        return results

    def _note(self, values: Any, settled: bool) -> None:
        for tensor in traced_tensors(values):
            # Triton has no pointer to complex numbers, so a real view of them counts as a buffer.
            if not tensor.is_complex() and (storage := storage_of(tensor)) not in self._buffers:
                self._buffers[storage] = tensor
                if settled:
                    self._settle(tensor)

    def _settle(self, buffer: Tensor) -> None:
        value = present_value(buffer)
        self._settled[id(value)] = value

    def _lower(self, op: Any, args: Sequence[Any]) -> Any:
        before = len(guards_on(args))
        with self, setting(RECORDER, self._record):
            results = LOWERED[op](*args)
        if added := guards_on(args)[before:]:
            conditions = " and ".join(map(str, added))
            raise ValueError(f"{op} can be lowered only for sizes with {conditions}; export those sizes as static")
        return results

    def _locate(self, tensor: Tensor) -> tuple[Tensor, int]:
        buffer = self._buffers.get(storage_of(tensor), tensor)
        card = dispatch.probe(buffer.device)
        if buffer.dtype == torch.float8_e4m3fn and card.lacks_fp8:
            raise ValueError(f"an FP8 cache cannot be lowered for sm{card.arch}, where Triton has no such type")
        offset: Any = tensor.storage_offset() - buffer.storage_offset() * buffer.itemsize // tensor.itemsize
        if surely(offset == example(offset)):
            return buffer, example(offset)
        keep_offsets_in_inductor()
        trace_long_products()
        return buffer, offset

    def _pinned(self, value: Any) -> Any:
        """The buffer with the strides that the kernel was told. Where it has them anyway, Inductor removes the copy.

        A write gives a buffer a new value with strides of its own, and Inductor's trace may lay any result out anew.
        """
        if not isinstance(value, Tensor) or id(present_value(value)) in self._settled:
            return value
        with without_guards(value):  # they would only be about broadcasting
            return value.new_empty_strided(value.shape, value.stride()).copy_(value)

    def _record(self, kernel: Any, programs: int, arguments: Sequence[Any], options: Mapping[str, int]) -> None:
        launch = Standalone(kernel, arguments, options, self._locate)
        pinned = {name: self._pinned(value) for name, value in launch.arguments.items()}
        for name, result in launch_on_copies(launch.kernel, programs, pinned, launch.written).items():
            overwrite(launch.arguments[name], result)
            self._settle(launch.arguments[name])


def lower(program: ExportedProgram) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program is a {type(program).__name__}; it must be what torch.export.export returns")
    for device in {x.device for node, _ in _calls_in(program) for x in _inputs_of(node)}:
        # The probe runs kernels, which it cannot do once the trace has begun.
        if (fault := device_fault(dispatch.probe(device))) is not None:
            advice = "; move it to the GPU with torch.export.passes.move_to_device_pass" * (device.type == "cpu")
            raise ValueError(f"the program attends on {device}, where Triton cannot: {fault}{advice}")
    dynamic = _dynamic_sizes(program)
    with _Lowering():
        lowered: ExportedProgram = program.run_decompositions({})
    if left := sorted({str(op) for _, op in _calls_in(lowered)}):
        raise ValueError(
            f"{', '.join(left)} cannot be lowered. That holds for gradients, for ring and Ulysses attention, for calls "
            "inside torch.cond or a loop, and for ops that write to an argument once run_decompositions has been run"
        )
    if lost := sorted(dynamic - _dynamic_sizes(lowered)):  # a package would not notice another size
        raise ValueError(f"PyTorch made {', '.join(lost)} static as it decomposed the program; export them as static")
    return lowered


def _dynamic_sizes(program: ExportedProgram) -> set[str]:
    inputs = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    shapes = {name: x.shape for name, x in inputs.items() if isinstance(x, Tensor)}
    return {
        f"{name}.shape[{at}]"
        for name, shape in shapes.items()
        for at, size in enumerate(shape)
        if not surely(size == example(size))
    }


def _calls_in(program: ExportedProgram) -> Iterator[tuple[torch.fx.Node, Any]]:
    """The nodes that call one of our ops, or pass one to a wrapper, each with that op."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            yield from ((node, op) for op in (node.target, *node.args[:1]) if _is_ours(op))


def _is_ours(op: object) -> bool:
    return getattr(op, "namespace", None) == "attn"


def _inputs_of(node: torch.fx.Node) -> list[Tensor]:
    return [x for source in node.all_input_nodes if isinstance(x := source.meta.get("val"), Tensor)]
