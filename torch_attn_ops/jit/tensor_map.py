"""Tensor maps, which tell the copy engine (TMA) how to cut tiles out of a tensor."""

import ctypes
import functools
from collections.abc import Sequence

from . import checked
from .driver import api

_MAP_BYTES = 128


class TileLayout:
    """All of a tensor map but the tensor's address. Dimensions run from the innermost, which is dense, outwards.

    A tile's rows are `box[0]` elements long, and are swizzled in shared memory at that width: 64 or 128 bytes.
    What a tile covers beyond the tensor arrives as zeros.
    """

    def __init__(self, itemsize: int, sizes: Sequence[int], outer_strides: Sequence[int], box: Sequence[int]) -> None:
        driver = api()
        self.element = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}")
        self.rank = len(sizes)
        self.geometry = (
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride * itemsize) for stride in outer_strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * self.rank,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0] * itemsize}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )


@functools.lru_cache(maxsize=4096)
def tensor_map(layout: TileLayout, address: int) -> bytes:
    """The map, to be passed inside a kernel's struct. Caching pays because torch's allocator repeats addresses."""
    encoded = checked(api().cuTensorMapEncodeTiled(layout.element, layout.rank, address, *layout.geometry))
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)
