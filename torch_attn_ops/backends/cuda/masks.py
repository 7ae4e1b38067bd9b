"""Launches csrc/attention/summarize.cu."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.device import Capabilities
from .arguments import pointer
from .forward_variants import MaskKind
from .variants import DTYPES, Summarize, load

_PATCH_ROWS, _PATCH_KEYS = 64, 128
_MASK = struct.Struct("=3Q4q4i")
_FREE_BYTES = 32 << 20


class Summary(NamedTuple):
    packed: bytes  # as struct Mask
    kind: MaskKind
    tensors: tuple[Tensor | None, ...]  # that it points to


NO_MASK = Summary(bytes(_MASK.size), MaskKind(), ())


def summarize(mask: Tensor, device: Capabilities, stream: int) -> Summary:
    batches, heads, rows, keys = mask.shape
    tiles, size = -(-keys // _PATCH_KEYS), mask.element_size()
    runs = batches * heads * -(-rows // _PATCH_ROWS)
    patches = mask.new_empty((runs, -(-tiles // 8)), dtype=torch.int64)  # a byte each
    strides = [0 if length == 1 else stride * size for length, stride in zip(mask.shape, mask.stride(), strict=True)]
    # A mask whose rows overlap in memory, as a sliding view's do, can be far smaller than a bit for each entry.
    extent = sum((length - 1) * stride for length, stride in zip(mask.shape, strides, strict=True))
    has_bits = mask.numel() // 8 <= extent + _FREE_BYTES
    shown = mask.new_empty((batches, heads, tiles, rows, 4), dtype=torch.int32) if has_bits else None
    packed = _MASK.pack(mask.data_ptr(), patches.data_ptr(), pointer(shown), *strides, *mask.shape)
    dtype = DTYPES[mask.dtype]
    load(Summarize(dtype), "attn_summarize_mask", device, 4 * _PATCH_ROWS).launch(runs * tiles, packed, stream)
    kind = MaskKind(dtype, rows == 1, dtype != "boolean" or not has_bits, _copy_bytes(mask, strides, extent))
    return Summary(packed, kind, (patches, shown))


def _copy_bytes(mask: Tensor, strides: list[int], extent: int) -> int:
    """The widest copy that can bring an additive mask to shared memory, or 0. `extent` is the last entry's offset."""
    size = mask.element_size()
    widths = (16, 4) if size in (2, 4) and mask.shape[3] > 1 else ()
    offsets = mask.data_ptr(), *strides[:3]
    fitting = (w for w in widths if size in (w, strides[3]) and all(x % w == 0 for x in offsets))
    return next((w for w in fitting if _has_room(mask, extent + size, w)), 0)


def _has_room(mask: Tensor, length: int, width: int) -> bool:
    """Whether the last copy lies in the mask's storage. It reads only entries, but a sanitizer counts it whole."""
    if length % width == 0:
        return True
    start = int(mask.storage_offset()) * mask.element_size()
    return start + length + -length % width <= mask.untyped_storage().nbytes()
