"""Launches csrc/attention/summarize.cu."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.device import Capabilities
from .variants import DTYPES, MaskKind, Summarize, load

_PATCH_ROWS, _PATCH_KEYS = 64, 128
_MASK = struct.Struct("=3Q4q4i")


class Summary(NamedTuple):
    packed: bytes  # as struct Mask
    kind: MaskKind
    tensors: tuple[Tensor, ...]  # that it points to


NO_MASK = Summary(bytes(_MASK.size), MaskKind(), ())


def summarize(mask: Tensor, device: Capabilities, stream: int) -> Summary:
    batches, heads, rows, keys = mask.shape
    tiles, size = -(-keys // _PATCH_KEYS), mask.element_size()
    patches = mask.new_empty((batches, heads, -(-rows // _PATCH_ROWS), tiles), dtype=torch.uint8)
    shown = mask.new_empty((batches, heads, tiles, rows, 4), dtype=torch.int32)
    strides = [0 if length == 1 else stride * size for length, stride in zip(mask.shape, mask.stride(), strict=True)]
    packed = _MASK.pack(mask.data_ptr(), patches.data_ptr(), shown.data_ptr(), *strides, *mask.shape)
    dtype = DTYPES[mask.dtype]
    load(Summarize(dtype), "attn_summarize_mask", device, 4 * _PATCH_ROWS).launch(patches.numel(), packed, stream)
    offsets = mask.data_ptr(), *strides[:3], keys * size
    pairs = dtype != "boolean" and strides[3] == size and all(offset % (2 * size) == 0 for offset in offsets)
    return Summary(packed, MaskKind(dtype, key_mask=rows == 1, mask_pairs=pairs), (patches, shown))
