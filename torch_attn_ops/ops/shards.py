"""Runs an inner op on each rank's part of its DTensors. Only `sharding` imports this, when it first meets one.

Each dimension of the mesh divides the batch, or the heads, or nothing. DTensor's own `register_sharding` cannot give
each shard its own seed, and does not keep groups of heads together.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..meta.arguments import Arguments, describe
from ..meta.rotary_arguments import RotaryArguments, describe_rotary
from ..private.compiler import tag_compile_caches
from ..private.dispatcher import written_arguments
from .library import named_arguments, picked
from .sharding import seed_of_part

Axis = Literal["batch", "heads"]

_CACHES = ("k_cache", "v_cache", "buffer")
_LEADERS = ("q", "x", "k", "v", *_CACHES)  # whose placements decide, in this order
_ROWS = frozenset({*_LEADERS, "qv", "out", "grad_out"})
_SUMS = frozenset({"lse", "remainder", "grad_lse"})
_BY_SEQUENCE = frozenset({"seqused_q", "seqused_k", "cache_seqlens", "cache_leftpad", "rotary_seqlens", "offsets"})
# With any of these, a tensor's first dimension does not count the sequences.
_INDIRECT = frozenset({"cu_seqlens", "cu_seqlens_q", "cu_seqlens_k_new", "page_table", "cache_batch_idx"})


def _dimension(name: str, ndim: int, axis: Axis, layout: str) -> int:
    """Where an argument or a result has this axis. Negative if it has none."""
    if name in _ROWS:
        batch, heads = ndim - 4, 2 if ndim == 4 and layout == "NHD" else 1
    elif name in _SUMS:
        batch, heads = ndim - 3, ndim - 2
    elif name == "attn_mask":
        batch, heads = ndim - 4, ndim - 3
    elif name in ("alibi_slopes", "sinks", "q_descale", "k_descale", "v_descale"):
        batch, heads = ndim - 2, ndim - 1
    else:
        batch, heads = ndim - 1 if name in _BY_SEQUENCE else -1, -1
    return batch if axis == "batch" else heads


class _Division:
    """How one call is divided. It follows from the inputs alone, so a backward finds that of its forward."""

    def __init__(self, tensors: dict[str, Tensor], layout: str, written: Sequence[str]):
        self.tensors, self.layout = tensors, layout
        self.rows: dict[str, Any] = {name: tensors[name] for name in (*written, *_LEADERS) if name in tensors}
        self.mesh = next(iter(self.rows.values())).device_mesh
        lead = "q" if "q" in tensors else "x"
        self.sizes: dict[Axis, int] = {"batch": self._size(lead, "batch"), "heads": self._size(lead, "heads")}
        self.axes: list[Axis | None] = []
        caches = [name for name in _CACHES if name in tensors]  # far larger than the rest, so they stay if they can
        for at in range(self.mesh.ndim):
            options = [axis for axis in self._wishes(at) if axis is None or self._can_divide(axis, at)]
            keeping = [axis for axis in options if all(self._is_placed(name, axis, at) for name in caches)]
            self.axes.append((keeping or options)[0])

    def _size(self, name: str, axis: Axis) -> int:
        x = self.tensors[name]
        dim = _dimension(name, x.ndim, axis, self.layout)
        return x.shape[dim] if dim >= 0 else 1

    def _wishes(self, at: int) -> list[Axis | None]:
        """What the inputs are divided by already. Divided otherwise, they move to a division that shares the work."""
        found: list[Axis | None] = [
            axis
            for name, x in self.rows.items()
            for axis in self.sizes
            if not x.placements[at].is_replicate() and self._is_placed(name, axis, at)
        ]
        if all(x.placements[at].is_replicate() for x in self.rows.values()):
            return [None]
        return [*found, *(axis for axis in reversed(self.sizes) if self.sizes[axis] > 1), None]

    def _can_divide(self, axis: Axis, at: int) -> bool:
        if axis == "batch" and self.tensors.keys() & _INDIRECT:
            return False
        parts = math.prod(self.mesh.size(dim) for dim, other in enumerate([*self.axes, axis]) if other == axis)
        # Equal sizes split alike, even unevenly. Groups of heads have to split evenly, and one KV head serves all.
        sizes = [self._size(name, axis) for name in self.rows if name in _LEADERS]
        return all(n in (1, self.sizes[axis]) or (axis == "heads" and n % parts == 0) for n in sizes)

    def _is_placed(self, name: str, axis: Axis | None, at: int) -> bool:
        x = self.rows[name]
        wanted = self._placement(name, x.shape, axis, Replicate())
        return type(x.placements[at]) is type(wanted) and x.placements[at] == wanted

    def _placement(self, name: str, shape: Sequence[int], axis: Axis | None, shared: Placement) -> Placement:
        if axis is None:
            return Replicate()
        dim = _dimension(name, len(shape), axis, self.layout)
        return shared if dim < 0 or (shape[dim] == 1 and self.sizes[axis] != 1) else Shard(dim)

    def placements(self, name: str, shape: Sequence[int], shared: Placement) -> list[Placement]:
        """`shared` is for where a tensor broadcasts over what is divided."""
        return [self._placement(name, shape, axis, shared) for axis in self.axes]

    def part(self, name: str) -> Tensor:
        """This rank's part of an argument. Of a replica that is a view, so an expanded mask stays compact."""
        x = self.tensors[name]
        if name == "seed":
            return self._seed(x.to_local() if isinstance(x, DTensor) else x)
        wanted = self.placements(name, x.shape, Replicate())
        held = x.placements if isinstance(x, DTensor) else [Replicate()] * len(wanted)
        moved = {new for old, new in zip(held, wanted, strict=True) if not old.is_replicate()}
        if isinstance(x, DTensor):
            target = tuple(new if new in moved else Replicate() for new in wanted)
            x = (x if target == held else cast(DTensor, x.detach()).redistribute(placements=target)).to_local()
        for at, new in enumerate(wanted):
            if isinstance(new, Shard) and new not in moved:
                each = (x.shape[new.dim] + self.mesh.size(at) - 1) // self.mesh.size(at)
                start = each * self.mesh.get_local_rank(at)
                x = x[(*[slice(None)] * new.dim, slice(start, start + each))]
        return x

    def _seed(self, seed: Tensor) -> Tensor:
        """Each rank drew from its own generator, so those that compute the same part have to agree on one draw."""
        drawn: list[Placement] = []
        index = 0
        for at, axis in enumerate(self.axes):
            drawn.append(Partial("max") if axis is None and self.mesh.size(at) > 1 else Replicate())
            if axis is not None:
                index = index * self.mesh.size(at) + self.mesh.get_local_rank(at)
        return seed_of_part(DTensor.from_local(seed, self.mesh, drawn).full_tensor(), index)

    def whole(self, name: str, part: Tensor, is_gradient: bool = False) -> DTensor:
        """The DTensor of a contiguous result."""
        shape = list(self.tensors[name].shape if name in self.tensors else part.shape)
        for axis, size in self.sizes.items():
            if name not in self.tensors and axis in self.axes:
                shape[_dimension(name, len(shape), axis, self.layout)] = size
        placements = self.placements(name, shape, Partial() if is_gradient else Replicate())
        stride: Any = tuple(math.prod(torch.sym_max(n, 1) for n in shape[at + 1 :]) for at in range(len(shape)))
        return DTensor.from_local(part, self.mesh, placements, shape=torch.Size(shape), stride=stride)


def _check(given: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Of the whole call, since parts of sizes that do not fit may. The cache's composite has checked its own."""
    first, mesh = next((name, x.device_mesh) for name, x in tensors.items() if isinstance(x, DTensor))
    for name, x in tensors.items():
        shown = f"{given['role']}_cache" if name == "buffer" else name
        if isinstance(x, DTensor) and x.device_mesh != mesh:
            raise ValueError(f"{shown} is on {x.device_mesh}; it must be on the mesh of {first}, {mesh}")
        if name in _ROWS and not isinstance(x, DTensor):
            raise TypeError(f"{shown} is a plain tensor; it must be a DTensor, as {first} is")
    if mesh.get_coordinate() is None:
        raise ValueError(f"{first} is on {mesh}, which does not hold this rank")
    if "x" in given:
        describe_rotary(given["x"], given["cos"], given["sin"], picked(RotaryArguments, given), traced=True)
    elif "cache_seqlens" not in given:
        describe(given["q"], given["k"], given["v"], picked(Arguments, given), traced=True)


@torch.no_grad()
def run(op: Any, results: Sequence[str], args: Sequence[Any]) -> Any:
    """`results` names, for each result, the argument that it is laid out like. Plain options count as replicated."""
    given = named_arguments(op, args)
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    written = written_arguments(op)
    _check(given, tensors)
    division = _Division(tensors, given.get("tensor_layout", "HND"), written)
    # A graph holds its rank's offsets. The disk cache tells ranks apart only by their devices, which may all be 0.
    tag_compile_caches(f"rank-{division.mesh.get_rank()}")
    parts = given | {name: division.part(name) for name in tensors}
    if "other_size" in parts:
        parts["other_size"] = [*parts["buffer"].shape[:3], parts["other_size"][3]]
    found = op(*parts.values())

    for name in written:
        target, filled = given[name], division.whole(name, parts[name])
        if filled.placements != target.placements:
            target.to_local().copy_(filled.redistribute(placements=target.placements).to_local())
        torch.autograd.graph.increment_version(target)
    if isinstance(found, Tensor):
        return division.whole(results[0], found)
    if "wanted" in given:
        return tuple(
            _gradient(division, name, x) if want else x
            for name, x, want in zip(results, found, given["wanted"], strict=True)
        )
    if not results:
        return None
    unused = {"seed"} if given.get("with_lse", True) else {"lse"}
    wholes = {name: x if name in unused else division.whole(name, x) for name, x in zip(results, found, strict=True)}
    if "seed" in wholes and "seed" in tensors:
        wholes["seed"] = tensors["seed"].clone()  # the backward derives its part's from it again
    return tuple(wholes.values())


def _gradient(division: _Division, name: str, part: Tensor) -> Tensor:
    whole = division.whole(name, part, is_gradient=True)
    return whole if isinstance(division.tensors[name], DTensor) else whole.full_tensor()


def no_backward(op: Any, grad: DTensor, *rest: Any) -> Tensor:
    """It raises as it runs. A compiler that traces it ahead needs only the result's shape."""
    with torch.no_grad():
        return DTensor.from_local(op(grad.to_local(), *rest), grad.device_mesh, [Replicate()] * grad.device_mesh.ndim)
