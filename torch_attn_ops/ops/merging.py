"""`merge`: plain aten ops, which autograd differentiates and a compiler fuses into one kernel."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..meta.merging import check_parts
from ..meta.outputs import accumulator
from .library import define, implement


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], *, tensor_layout: str = "HND") -> tuple[Tensor, Tensor]:
    """(out, lse) of attention over all the keys, from those of the same queries over disjoint sets of them.

    Args:
        outs: one or more tensors of one shape: dense in `tensor_layout`, or packed as (total, heads, dim).
        lses: one for each: (B, H, Sq), or (H, total). Where one is infinite, that part's row is empty and is not read.
        tensor_layout: "HND" or "NHD".

    Returns:
        A contiguous out, in the dtype that `outs` promote to, and lse, in fp32 or fp64. Both have gradients.
    """
    out, lse = torch.ops.attn.merge(outs, lses, tensor_layout=tensor_layout)
    return out, lse


def _merge(outs: list[Tensor], lses: list[Tensor], *, tensor_layout: str = "HND") -> tuple[Tensor, Tensor]:
    check_parts(outs, lses, tensor_layout)
    out_dtype = functools.reduce(torch.promote_types, [x.dtype for x in outs])
    dtype = accumulator(out_dtype)

    def by_row(x: Tensor) -> Tensor:
        return (x if x.ndim == 3 and tensor_layout == "HND" else x.mT)[..., None]

    empties = [lse.isinf() for lse in lses]
    logs = [lse.to(dtype).masked_fill(empty, -torch.inf) for lse, empty in zip(lses, empties, strict=True)]
    # Rows that are empty in every part take finite stand-ins, so that no NaN arises, here or in the backward.
    nowhere = functools.reduce(torch.logical_and, empties)
    top = functools.reduce(torch.maximum, logs).detach().masked_fill(nowhere, 0)
    weights = [(log - top).exp() for log in logs]
    total = functools.reduce(torch.add, weights).masked_fill(nowhere, 1)
    terms = (
        (torch.where(by_row(empty), 0, out), by_row(weight / total))
        for out, empty, weight in zip(outs, empties, weights, strict=True)
    )
    merged = torch.mul(*next(terms))
    for out, share in terms:
        merged = merged.addcmul(out, share)  # not in place: vmap may map this part and not the first
    return merged.to(out_dtype).contiguous(), (top + total.log()).masked_fill(nowhere, -torch.inf).contiguous()


define("merge", '(Tensor[] outs, Tensor[] lses, *, str tensor_layout="HND") -> (Tensor out, Tensor lse)')
implement("merge", "CompositeImplicitAutograd", _merge)
implement("merge", "FuncTorchBatchedDecomposition", _merge)
