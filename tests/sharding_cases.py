"""Places a whole problem on a mesh, and holds the result to the oracle. These run on the ranks."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import torch_attn_ops

from . import gradient_oracle, oracle

# A division is a letter for each dimension of the mesh: batch, heads, tokens, channels, replicated, or partial sums.
DIMENSIONS = {"HND": "bhtc", "NHD": "bthc", "packed": "thc"}


@functools.cache
def mesh_of(ndim, device_type):
    size = dist.get_world_size()
    return init_device_mesh(device_type, (size,) if ndim == 1 else (min(2, size), max(size // 2, 1)))


def collectives(division):
    """How many this rank has made on the mesh. Under CommDebugMode, `torch.compile` would not compile."""
    return sum(group._get_sequence_number_for_group() for group in mesh_of(len(division), "cpu").get_all_groups())


def placements(division, dimensions):
    return tuple(Shard(dimensions.index(x)) if x in dimensions else Replicate() for x in division)


def placed(x, division, dimensions):
    """Every rank has the whole tensor, so this communicates nothing."""
    mesh, places = mesh_of(len(division), x.device.type), list(placements(division, dimensions))
    part = distribute_tensor(x, mesh, places, src_data_rank=None).to_local().clone()
    for at in (at for at, letter in enumerate(division) if letter == "p"):
        part, places[at] = part * [2, -1, 1, -1][mesh.get_local_rank(at)], Partial()
    return DTensor.from_local(part, mesh, places, shape=x.shape, stride=x.contiguous().stride())


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def layout_of(problem):
    return DIMENSIONS["packed" if "cu_seqlens_q" in problem.options else problem.options.get("tensor_layout", "HND")]


def distributed(problem, division, others=None):
    """The problem's arguments by name. `others` has the division and dimensions of any that are not placed like q.

    The options that it does not name stay plain tensors.
    """
    how = dict.fromkeys("qkv", (division, layout_of(problem))) | (others or {})
    given = problem.tensors | {name: placed(problem.tensors[name], *how[name]) for name in how}
    return given | {name: given[name].detach().requires_grad_() for name in problem.wanted}


def check(problem, division, others=None, result=None, attention=torch_attn_ops.flash_with_lse):
    """Returns the gradients' placements by name, and how many collectives the two passes made.

    `result` is the output's division, if that is not q's.
    """
    given, layout = distributed(problem, division, others), layout_of(problem)
    sums = "ht" if layout == "thc" else "bht"
    result = result or division
    incoming = placed(problem.grad_out, result, layout), placed(problem.grad_lse, result, sums)
    before = collectives(division)
    out, lse = attention(**given)
    found = torch.autograd.grad((out, lse), [given[name] for name in problem.wanted], incoming)
    traffic = collectives(division) - before
    assert (out.placements, lse.placements) == (placements(result, layout), placements(result, sums))
    gradients = dict(zip(problem.wanted, found, strict=True))
    assert all(isinstance(x, DTensor) == isinstance(given[name], DTensor) for name, x in gradients.items())
    got = {name: whole(x) for name, x in (gradients | {"out": out, "lse": lse}).items()}
    want = dict(zip(("out", "lse"), oracle.attention(**problem.tensors), strict=True))
    torch.testing.assert_close(got, want | gradient_oracle.gradients(problem, None), atol=1e-9, rtol=1e-9)
    return {name: getattr(x, "placements", None) for name, x in gradients.items()}, traffic
