"""The online softmax.

A row's running maximum, `top`, is kept in the units of the product, and only differences from it are multiplied by the
row's `factor` to give powers of two. So no finite score overflows, and the largest gets the same weight at any size.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
FLOAT_TINY = tl.constexpr(2.0**-126)

# The most that a product of codes may add to an exponent. The FMA that makes the exponents leaves a residual of up to
# 2**-23 of that, and this holds it to a half. Where the limit binds, quantization has already moved each exponent by
# a hundred or more.
MAX_POWER = 2.0**22


class Products(NamedTuple):
    """The size of the products of quantized rows."""

    UNIT: tl.constexpr  # counted in this, a product times a key scale is no larger than a key
    MAX_SLOPE: tl.constexpr  # the most that a product of 1 may add to an exponent


def products_of(code_max: float, width: int) -> Products:
    code_bound, terms = triton.next_power_of_2(int(code_max)), triton.next_power_of_2(max(width, 128))
    return Products(tl.constexpr(float(code_bound * terms)), tl.constexpr(MAX_POWER / (code_bound**2 * terms)))


class Exponents(NamedTuple):
    """A score's weight is 2 ** ((score - top) * factor + shift)."""

    factor: tl.tensor  # for each row; positive and finite, so that a hidden score's weight is 0
    shift: tl.tensor  # puts the weights where their type has room


@triton.jit
def exponents(scale: tl.tensor, shift: tl.tensor) -> Exponents:
    """`scale` turns `top` into a score, and is not negative."""
    return Exponents(tl.clamp(scale * LOG2_E, FLOAT_TINY, FLOAT_MAX, propagate_nan=tl.PropagateNan.ALL), shift)


@triton.jit
def _or_zero(maximum: tl.tensor) -> tl.tensor:
    """A row that has seen no key has a maximum of -inf, which cannot be subtracted from its scores."""
    return tl.where(maximum == -float("inf"), 0.0, maximum)


@triton.jit
def weigh(
    products: tl.tensor, key_scale: "tl.tensor | None", top: tl.tensor, units: Exponents, size: Products
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's weights, the decay of all earlier ones, and the new top. Codes come with a `key_scale`."""
    peak = tl.max(products, 1).to(tl.float32)
    if key_scale is None:
        new_top = tl.maximum(top, peak)
        base = _or_zero(new_top)
        powers = tl.fma(products - base[:, None], units.factor[:, None], units.shift)
    else:
        tile_top = peak * (1 / size.UNIT) * key_scale
        new_top = tl.maximum(top, tile_top)
        base = _or_zero(new_top)
        slope = tl.clamp(units.factor * (1 / size.UNIT) * key_scale, FLOAT_TINY, size.MAX_SLOPE)
        offset = tl.fma(-_or_zero(peak), slope, tl.fma(tile_top - base, units.factor, units.shift))
        powers = tl.fma(products.to(tl.float32), slope[:, None], offset[:, None])
    return tl.exp2(powers), tl.exp2((top - base) * units.factor), new_top


@triton.jit
def log_sum(top_score: tl.tensor, total: tl.tensor, units: Exponents) -> tl.tensor:
    """The natural log of the sum of exp(score), from the sum of the weights."""
    return top_score + (tl.log2(total) - units.shift) * (1 / LOG2_E)


@triton.jit
def excess(products: tl.tensor, scale: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """score - lse, for scores that are only scaled. The forward's weights come from those scores unrounded.

    Past 2**30 they are rounded all the same, or what that took from lse would crowd a row's sum out of its remainder.
    """
    fused = tl.where(tl.abs(lse) < 2.0**30, lse, 0.0)
    return tl.fma(products, scale, -fused) - (lse - fused)


@triton.jit
def within_range(average: tl.tensor, weighted: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Rounding can carry an average of finite values past the largest that the dtype holds."""
    rounded_over = (tl.abs(average) > LARGEST) & (tl.abs(weighted) < float("inf"))
    return tl.where(rounded_over, tl.where(average > 0, LARGEST, -LARGEST), average)
