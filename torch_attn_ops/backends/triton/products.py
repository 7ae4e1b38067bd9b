"""Products of fp32 tiles on the tensor cores, which would otherwise round them to tf32."""

import triton
import triton.language as tl

BF16_MAX = tl.constexpr(3.3895313892515355e38)


@triton.jit
def to_bf16(tile: tl.tensor) -> tl.tensor:
    """Keeps what is finite so."""
    return tl.where(tl.abs(tile) < float("inf"), tl.clamp(tile, -BF16_MAX, BF16_MAX), tile).to(tl.bfloat16)


@triton.jit
def bf16_terms(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three tiles whose sum is the fp32 one, largest first."""
    high = tl.clamp(tile, -BF16_MAX, BF16_MAX).to(tl.bfloat16)
    rest = tile - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def add_product(left: tl.tensor, right: tl.tensor, addend: "tl.tensor | None") -> tl.tensor:
    """left @ right + addend, as accurate as the operands' dtype."""
    if left.dtype == tl.float32:
        a, b = bf16_terms(left), bf16_terms(right)
        # The tensor cores' sums truncate, so the small terms come first, and the addend is added apart.
        result = tl.dot(a[1], b[1], tl.dot(a[2], b[0], tl.dot(a[0], b[2])))
        result = tl.dot(a[0], b[0], tl.dot(a[1], b[0], tl.dot(a[0], b[1], result)))
        if addend is not None:
            result += addend
    else:
        result = tl.dot(left, right, addend, out_dtype=tl.int32 if left.dtype == tl.int8 else tl.float32)
    return result
