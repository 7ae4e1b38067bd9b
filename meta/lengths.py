"""The checks of lengths that live in tensors, made only where reading them costs nothing or was asked for."""

import torch
from torch import Tensor

from ..private.python import variable_reader
from .cache import CacheCall, CacheTensors
from .call import Call, Tensors
from .device import is_capturing
from .rotary import Rotary
from .sequences import locate
from .staging import Staging

CHECK_VARIABLE = "TORCH_ATTN_OPS_CHECK"
_checking = variable_reader(CHECK_VARIABLE)


def check_lengths(call: Call, tensors: Tensors) -> None:
    if _may_read(call.device):
        _check_side("q", call.q_len, tensors.cu_seqlens_q, tensors.seqused_q)
        _check_side("k", call.k_len, tensors.cu_seqlens_k, tensors.seqused_k)


def check_used(staging: Staging, used: Tensor | None) -> None:
    if used is not None and _may_read(staging.device):
        _check_side("k", staging.tokens, None, used)


def check_sequences(call: CacheCall, tensors: CacheTensors) -> None:
    if not _may_read(call.device):
        return
    _check_bounds("cu_seqlens_q", tensors.cu_seqlens_q, "q", call.q_len)
    _check_bounds("cu_seqlens_k_new", tensors.cu_seqlens_k_new, "k", call.new_len)
    sequences, faults = locate(call, tensors)
    for name, rule, wrong in faults:
        if wrong.any():
            at = wrong.nonzero()[0].tolist()
            if name == "page_table":
                at[0] = int(sequences.row[at[0]])
            value = int(getattr(tensors, name)[tuple(at)])
            raise ValueError(f"{name}{at} is {value}; it must {rule}")


def check_packing(rotary: Rotary, bounds: Tensor | None) -> None:
    if bounds is not None and _may_read(rotary.device):
        _check_bounds("cu_seqlens", bounds, "x", rotary.tokens)


def _may_read(device: torch.device) -> bool:
    return device.type == "cpu" or (_checking() == "1" and not is_capturing(device))


def _check_bounds(name: str, bounds: Tensor | None, owner: str, tokens: int) -> None:
    if bounds is not None:
        wrong = (bounds < 0) | (bounds > tokens) | (bounds < bounds.cummax(0).values)
        _refuse(name, bounds, wrong, f"never fall, and stay from 0 to the {tokens} tokens of {owner}")


def _check_side(side: str, tokens: int, bounds: Tensor | None, used: Tensor | None) -> None:
    _check_bounds(f"cu_seqlens_{side}", bounds, side, tokens)
    if used is not None:
        wrong = (used < 0) | (used > (tokens if bounds is None else bounds.diff()))
        _refuse(f"seqused_{side}", used, wrong, "be from 0 to the length of its sequence")


def _refuse(name: str, values: Tensor, wrong: Tensor, rule: str) -> None:
    if wrong.any():
        index = int(wrong.nonzero()[0])
        raise ValueError(f"{name}[{index}] is {int(values[index])}; it must {rule}")
