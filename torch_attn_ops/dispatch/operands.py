"""Turns the tensors that a user gave into those that `backends.Backend` promises, copying only what it must."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..backends.limits import MAX_LENGTH, TABLE_DTYPES
from ..backends.masks import compact, distinct, key_shares
from ..meta.backward import Results
from ..meta.call import Call, Staged, Tensors
from ..meta.quantized import QuantizedKeys, QuantizedQueries, QuantizedValues
from ..meta.staging import Sources, Staging
from ..meta.staging_arguments import StagingArguments
from ..meta.symbols import RECORDER, surely

ALIGNMENT = 16  # bytes
_INT32 = torch.iinfo(torch.int32)

AnyForm = TypeVar("AnyForm", QuantizedQueries, QuantizedKeys, QuantizedValues)


def for_kernels(call: Call, tensors: Tensors) -> Tensors:
    if tensors.staged is not None:
        tensors = _with_forms(tensors, tensors.staged, _addressable_data, _dense)
    q, k, v = tensors[:3]
    if not has_aligned_rows(q, k, v):
        tensors = tensors._replace(q=with_aligned_rows(q), k=with_aligned_rows(k), v=with_aligned_rows(v))
    if not call.options:
        return tensors
    converted: dict[str, Any] = {
        name: _CONVERSIONS[name](getattr(tensors, name), call) for name in call.options if name in _CONVERSIONS
    }
    return tensors._replace(**converted)


def results_for_kernels(call: Call, results: Results) -> Results:
    out, lse, remainder, grad_out, grad_lse = results
    grad_lse = None if grad_lse is None else _dense(grad_lse)
    if not (out.dtype == grad_out.dtype == call.dtype and has_aligned_rows(out, grad_out)):
        out, grad_out = (with_aligned_rows(x.to(call.dtype)) for x in (out, grad_out))
    return Results(out, _dense(lse), _dense(remainder), grad_out, grad_lse)


def with_whole_batch(call: Call, tensors: Tensors, staged: Staged) -> Tensors:
    """A staged call's inputs, with those of batch 1 expanded."""

    def expanded(tensor: Tensor) -> Tensor:
        is_shared = surely(tensor.shape[0] == 1) and not surely(call.batch == 1)
        return tensor.expand(call.batch, *tensor.shape[1:]) if is_shared else tensor

    return _with_forms(tensors._replace(v=expanded(tensors.v)), staged, expanded, expanded)


def sources(staging: Staging, x: Tensor, arguments: StagingArguments) -> Sources:
    """A staging's inputs, though x's rows may not be aligned yet."""
    batch, heads = staging.batch, staging.heads
    weight, mean, mask, used = arguments.norm_weight, arguments.mean, arguments.attn_mask, arguments.seqused_k
    cos, sin = (
        _dense(table).expand(batch, -1, -1) if table is not None and staging.rotary_dim else None
        for table in (arguments.cos, arguments.sin)
    )
    if mask is None and used is not None:
        mask = used.new_ones(1, dtype=torch.bool)
    return Sources(
        x=x if arguments.tensor_layout == "HND" else x.transpose(1, 2),
        norm_weight=None if weight is None else _dense(weight).expand(heads, -1),
        cos=cos,
        sin=sin,
        mean=None if mean is None else _dense(mean.expand(batch, -1, -1)),
        shares=key_shares(mask, used, batch, heads, staging.tokens) if x.numel() else None,
    )


def has_aligned_rows(*tensors: Tensor) -> bool:
    if RECORDER.get():
        return all(surely(x.stride(-1) == 1) and _surely_aligned(x, *x.stride()[:-1]) for x in tensors)
    bits = 0
    for x in tensors:
        bits |= _row_step(x.stride()) * x.itemsize | x.data_ptr()
    return not bits % ALIGNMENT


def _surely_aligned(tensor: Tensor, *strides: int) -> bool:
    """For a traced tensor. Inductor aligns every buffer, and copies an input that is not aligned."""
    return all(surely(step * tensor.itemsize % ALIGNMENT == 0) for step in (tensor.storage_offset(), *strides))


@functools.lru_cache(maxsize=1024)
def _row_step(strides: tuple[int, ...]) -> int:
    """What every row's offset is a multiple of. Unless rows are contiguous it is 1, which is never aligned."""
    return math.gcd(*strides[:-1]) if strides[-1] == 1 else 1


def aligned_view(tensor: Tensor) -> Tensor | None:
    """The same elements with aligned rows, if only the strides of dimensions of size 1 were in the way."""
    if has_aligned_rows(tensor):
        return tensor
    *outer, last = (0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    view = tensor.as_strided(tensor.shape, (*outer, 1 if tensor.shape[-1] == 1 else last))
    return view if has_aligned_rows(view) else None


def empty_with_aligned_rows(like: Tensor) -> Tensor:
    *outer, dim = like.shape
    padding = -dim % (ALIGNMENT // like.element_size())
    # The kernels fetch the last 8 bytes of an FP8 row as half of 16, and should find no unwritten memory there.
    make = like.new_zeros if padding == 8 and like.element_size() == 1 else like.new_empty
    return make((*outer, dim + padding))[..., :dim]


def with_aligned_rows(tensor: Tensor) -> Tensor:
    if (view := aligned_view(tensor)) is not None:
        return view
    once = distinct(tensor, tensor.ndim - 1)
    return empty_with_aligned_rows(once).copy_(once).expand(tensor.shape)


def writing(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Lets PyTorch's ops write an inference tensor, as kernels do. Otherwise they write it, and then raise."""
    return torch.inference_mode() if tensor.is_inference() and not RECORDER.get() else contextlib.nullcontext()


def as_indices(indices: Tensor) -> Tensor:
    if indices.dtype != torch.int32:
        # Clamped first, or a value that is out of range could wrap around to one that is not.
        indices = indices.clamp(_INT32.min, _INT32.max).int()
    return _with_dense_rows(indices)


def as_tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if cos.dtype != sin.dtype or cos.dtype not in TABLE_DTYPES:
        cos, sin = cos.float(), sin.float()
    return _with_dense_rows(cos), _with_dense_rows(sin)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    if strides[-1] == 1:
        return tensor
    if tensor.shape[-1] == 1:
        return tensor.as_strided(tensor.shape, (*strides[:-1], 1))
    return tensor.clone(memory_format=torch.contiguous_format)


def _dense(tensor: Tensor) -> Tensor:
    """As contiguous and aligned fp32."""
    aligned = _surely_aligned(tensor) if RECORDER.get() else tensor.data_ptr() % ALIGNMENT == 0
    if aligned and tensor.dtype == torch.float32 and tensor.is_contiguous():
        return tensor
    return tensor.new_empty(tensor.shape, dtype=torch.float32).copy_(tensor)


def _addressable_data(data: Tensor) -> Tensor:
    view = aligned_view(data)
    if view is not None and (view.is_contiguous() or view[0, 0].is_contiguous()):
        return view
    return distinct(data, 2).clone(memory_format=torch.contiguous_format).expand(data.shape)


def _with_forms(
    tensors: Tensors, staged: Staged, for_data: Callable[[Tensor], Tensor], for_others: Callable[[Tensor], Tensor]
) -> Tensors:
    def converted(form: AnyForm) -> AnyForm:
        return type(form)(for_data(form.data), *map(for_others, form[1:]))

    queries, keys, values = staged
    staged = Staged(queries and converted(queries), converted(keys), values and converted(values))
    data = {name: form.data for name, form in zip("qkv", staged, strict=True) if form is not None}
    return tensors._replace(staged=staged, **data)


def _lengths(lengths: Tensor, call: Call) -> Tensor:
    # Clamped first, or a length that is too long could wrap around to a short one.
    return (lengths if lengths.dtype == torch.int32 else lengths.clamp(0, MAX_LENGTH).int()).contiguous()


_CONVERSIONS: dict[str, Callable[[Tensor, Call], Tensor]] = {
    "attn_mask": lambda mask, call: compact(mask),
    "alibi_slopes": lambda slopes, call: slopes.float().expand(call.batch, call.heads),
    **dict.fromkeys(("sinks", "q_descale", "k_descale", "v_descale"), lambda x, call: x.float().contiguous()),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"), _lengths),
}
