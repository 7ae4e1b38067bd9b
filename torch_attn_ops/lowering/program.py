"""Traces a program again, with each inner op opened up and each of its launches recorded in the graph."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from .. import dispatch
from ..backends.triton.availability import device_fault
from ..backends.triton.standalone import Standalone
from ..meta.symbols import RECORDER, example, setting, surely
from ..ops.private import export_as_general
from . import private
from .calls import LOWERED

_ALLOCATIONS = torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default


class _Buffer(NamedTuple):
    tensor: Tensor
    settled: bool  # its strides are the same in every trace: it is an input, or was allocated and not computed


class _Lowering(private.TorchDispatchMode):
    """Sees each op before the program is made functional.

    Kernels get whole buffers and offsets, never views. A view that was written would be copied back into its buffer,
    and for a KV cache that would cost more than the attention.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: dict[int, _Buffer] = {}  # by storage: the first tensor that was seen with it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note((args, kwargs), settled=True)
        if op in _ALLOCATIONS and RECORDER.get():
            for size in args[-1]:
                export_as_general(size)
        if op in LOWERED:
            results = self._lower(op, args)
        elif _is_ours(op) and private.is_composite(op):
            with self:
                results = private.run_composite(op, *args, **(kwargs or {}))
        else:
            results = op(*args, **(kwargs or {}))
        self._note(results, settled=op in _ALLOCATIONS)
        return results

    def _note(self, values: Any, settled: bool) -> None:
        for tensor in private.traced_tensors(values):
            if not tensor.is_complex():  # Triton has no pointer to those, so a real view counts as a buffer
                self._buffers.setdefault(private.storage_of(tensor), _Buffer(tensor, settled))

    def _lower(self, op: Any, args: Sequence[Any]) -> Any:
        guards = private.shape_env_of(args).guards
        before = len(guards)
        with self, setting(RECORDER, self._record):
            results = LOWERED[op](*args)
        if len(guards) > before:
            conditions = " and ".join(str(guard.expr) for guard in guards[before:])
            raise ValueError(f"{op} can be lowered only for sizes with {conditions}; export those sizes as static")
        return results

    def _buffer_of(self, tensor: Tensor) -> _Buffer:
        return self._buffers.get(private.storage_of(tensor), _Buffer(tensor, settled=True))

    def _locate(self, tensor: Tensor) -> tuple[Tensor, int]:
        buffer = self._buffer_of(tensor).tensor
        offset: Any = tensor.storage_offset() - buffer.storage_offset() * buffer.itemsize // tensor.itemsize
        if surely(offset == example(offset)):
            return buffer, example(offset)
        private.keep_offsets()
        return buffer, offset

    def _pinned(self, value: Any) -> Any:
        """The kernels hold the strides of this trace, and Inductor's own may lay a result out otherwise.

        Where it does not, it removes the copy.
        """
        if not isinstance(value, Tensor) or self._buffer_of(value).settled:
            return value
        with private.shape_env_of(value).suppress_guards():  # they would only be about broadcasting
            return value.new_empty_strided(value.shape, value.stride()).copy_(value)

    def _record(self, kernel: Any, programs: int, arguments: Sequence[Any], options: Mapping[str, int]) -> None:
        launch = Standalone(kernel, arguments, options, self._locate)
        pinned = {name: self._pinned(value) for name, value in launch.arguments.items()}
        for name, result in private.launch_on_copies(launch.kernel, programs, pinned, launch.written).items():
            private.overwrite(launch.arguments[name], result)


def lower(program: ExportedProgram) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program is a {type(program).__name__}; it must be what torch.export.export returns")
    for device in {x.device for node, _ in _calls_in(program) for x in _inputs_of(node)}:
        # The probe runs kernels, which it cannot do once the trace has begun.
        if (fault := device_fault(dispatch.probe(device))) is not None:
            advice = "; move it to the GPU with torch.export.passes.move_to_device_pass" * (device.type == "cpu")
            raise ValueError(f"the program attends on {device}, where Triton cannot: {fault}{advice}")
    with _Lowering():
        lowered: ExportedProgram = program.run_decompositions({})
    if left := sorted({str(op) for _, op in _calls_in(lowered)}):
        raise ValueError(
            f"{', '.join(left)} cannot be lowered. That holds for gradients, for ring and Ulysses attention, for calls "
            "inside torch.cond or a loop, and for ops that write to an argument once run_decompositions has been run"
        )
    return lowered


def _calls_in(program: ExportedProgram) -> Iterator[tuple[torch.fx.Node, Any]]:
    """The nodes that call one of our ops, or pass one to a wrapper, each with that op."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            yield from ((node, op) for op in (node.target, *node.args[:1]) if _is_ours(op))


def _is_ours(op: object) -> bool:
    return getattr(op, "namespace", None) == "attn"


def _inputs_of(node: torch.fx.Node) -> list[Tensor]:
    return [x for source in node.all_input_nodes if isinstance(x := source.meta.get("val"), Tensor)]
