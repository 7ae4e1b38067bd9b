// The running softmax over key tiles.
#pragma once
#include "attention/mask.cuh"

// INTEGERS says how the products are held, and WEIGHT is the type in which the weights multiply V. Unless SUMS, the
// tensor cores sum the weights. UNROUNDED asks for their sum before rounding too, which a backward rebuilds them by.
template <int KEYS, bool INTEGERS, Dtype WEIGHT, bool SUMS, bool UNROUNDED = false>
struct Softmax {
  static constexpr int SCORES = KEYS / 2, WEIGHT_WORDS = SCORES * bytes_of(WEIGHT) / 4;

  // A weight is 2^SHIFT * exp(score - top), and `top` may lag the row's maximum until a weight would pass
  // 2^(SHIFT + SLACK). FP8 and fp16 weights then reach the top of their range. bf16 weights stay small, so that no
  // sum of finite values overflows.
  static constexpr float SHIFT = WEIGHT == Dtype::bf16 ? -32 : 7;
  static constexpr float SLACK = WEIGHT == Dtype::e4m3 ? 1.8f : 8.f;
  // From here on one fused multiply-add no longer cancels the largest score against `top` well enough.
  static constexpr float LARGE = 0x1p14f;

  float top[2] = {-infinity(), -infinity()};
  float sum[2] = {0, 0}, unrounded[2] = {0, 0};  // this thread's parts

  // Replaces a tile of products by their weights; score = product * factor. If the tops move, rescale(decay) must
  // bring earlier results along. Most tiles leave the tops where they are, and run straight through with one vote.
  //
  // mask.apply(scores) suits any tile, and is used if mask.general(); only then may a factor be negative. If
  // mask.has_holes(), the mask takes at least -HIDES from the scores outside mask.shown. Their weights are then zero
  // unless they lie far above the tops. Returns whether making them so is left to clear_holes.
  template <class TileMask, class Rescale>
  DEVICE bool step(u32 (&tile)[SCORES], const float (&factor)[2], const TileMask& mask, Rescale rescale) {
    float slope[2] = {}, offset[2] = {}, best[2] = {};  // a weight is 2^(product * slope + offset)
    auto outgrows_top = [&](int r) { return fmaf(best[r], slope[r], offset[r]) > SHIFT + SLACK; };
    bool general = mask.general(), unusual = false, holes = mask.has_holes();
    UNROLL for (int r = 0; r < 2; ++r) {
      slope[r] = factor[r] * LOG2_E, offset[r] = fmaf(top[r], -LOG2_E, SHIFT), best[r] = largest_product(tile, r);
      unusual |= outgrows_top(r) | (fabsf(top[r]) >= LARGE);
      // A slope near zero does not take even the lowest product to a weight of zero.
      const bool can_hide = fmaf(product<INTEGERS>(LOWEST), slope[r], offset[r]) < -160;
      if (ADDS) general |= holes & (mask.shown[r] != 0) & !can_hide;
    }
    if (__builtin_expect(any_lane(unusual | general), false)) {
      const float earlier[2] = {top[0], top[1]};
      const float with_holes[2] = {best[0], best[1]};
      if (holes) {
        UNROLL for (int r = 0; r < 2; ++r) {
          best[r] = largest_product(tile, r, mask.shown[r]) - (mask.shown[r] ? 0 : infinity());
        }
      }
      float raised[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        best[r] = max_over<4>(best[r]), raised[r] = fmaxf(best[r] * factor[r], top[r]);
        general |= (fabsf(raised[r]) >= LARGE) | (holes & (with_holes[r] * factor[r] + HIDES > raised[r] - 200));
      }
      if (any_lane(general)) {
        subtract_tops(tile, factor, mask);
        holes = false;
        // Differences in fixed point cannot hold a NaN. Times zero, an infinite factor or top makes one here.
        UNROLL for (int r = 0; r < 2; ++r) {
          slope[r] = fmaf(factor[r], 0, LOG2_E / FIXED_ONE), offset[r] = fmaf(finite_top(r), 0, SHIFT);
        }
      } else {
        // A row that moved because its neighbour had to would round differently for a later query's sake. FP8 rows
        // do so all the same: with so little slack, it spares them many steps like this one.
        UNROLL for (int r = 0; r < 2; ++r) {
          if (WEIGHT == Dtype::e4m3 || outgrows_top(r)) top[r] = raised[r], offset[r] = fmaf(top[r], -LOG2_E, SHIFT);
        }
      }
      const float decay[2] = {decay_since(0, earlier[0]), decay_since(1, earlier[1])};
      sum[0] *= decay[0], sum[1] *= decay[1];
      if (UNROUNDED) unrounded[0] *= decay[0], unrounded[1] *= decay[1];
      rescale(decay);
    }
    if (ADDS && holes) {
      hide<LOWEST>(tile, mask.shown);
      UNROLL for (int r = 0; r < 2; ++r) {
        if (mask.shown[r] == 0) slope[r] = 1, offset[r] = -infinity();
      }
    }
    UNROLL for (int i = 0; i < SCORES; ++i) {
      const int r = row_of(i);
      float weight = fast_exp2(fmaf(product<INTEGERS>(tile[i]), slope[r], offset[r]));
      if (UNROUNDED) unrounded[r] += weight;
      if (SUMS && WEIGHT == Dtype::e4m3) weight = nearest_e4m3(weight);
      // With no chain through the loop, ptxas makes all the conversions before the first exponential instead of in
      // the gaps between them.
      if (SUMS) sum[r] += weight;
      else if (!UNROUNDED && i % 4 == 0) sum[0] += weight;
      tile[i] = __float_as_uint(weight);
    }
    return !ADDS && holes;
  }

  // The weights as the A operand of their product with V. In FP8 this is where KEY_ORDER comes from.
  static DEVICE void pack_weights(const u32 (&tile)[SCORES], u32 (&words)[WEIGHT_WORDS]) {
    auto weight = [&](int i) { return __uint_as_float(tile[i]); };
    UNROLL for (int w = 0; w < WEIGHT_WORDS; ++w) {
      if constexpr (WEIGHT == Dtype::e4m3) {
        const int i = w / 2 * 8 + w % 2 * 2;
        words[w] = pack_e4m3(weight(i), weight(i + 1), weight(i + 4), weight(i + 5));
      } else {
        words[w] = pack<WEIGHT>(weight(2 * w), weight(2 * w + 1));
      }
    }
  }

  // FP8 weights that nothing has summed yet are cleared four at a time.
  static DEVICE void clear_holes(u32 (&words)[WEIGHT_WORDS], const u32 (&shown)[2]) {
    if constexpr (!ADDS) {
      UNROLL for (int w = 0; w < WEIGHT_WORDS; ++w) words[w] &= bytes_from_bits(shown[w % 2] >> w / 2 * 4);
    }
  }

  // What takes a result that is relative to an earlier top to the present one.
  DEVICE float decay_since(int r, float earlier_top) const { return fast_exp2((earlier_top - finite_top(r)) * LOG2_E); }

  // Of the scores less `base`.
  DEVICE float log_sum_exp(int r, float total, float base = 0) const {
    return fmaf(log2f(total * exp2f(-SHIFT)), LN_2, top[r] - base);
  }

 private:
  static constexpr bool ADDS = SUMS || UNROUNDED;  // so holes have to be cleared before the weights are made
  // Integer products are replaced by integers, in these units.
  static constexpr float FIXED_ONE = INTEGERS ? 0x1p15f : 1;
  static constexpr u32 LOWEST = INTEGERS ? 0x80000000 : MINUS_INFINITY;  // of all products

  // A row that has seen no key has no maximum, and all its weights are exp(-inf - 0).
  DEVICE float finite_top(int r) const { return top[r] == -infinity() ? 0 : top[r]; }

  static DEVICE float largest_product(const u32 (&tile)[SCORES], int r, u32 shown = ~0u) {
    auto bits = [&](int i) { return shown >> bit_of(i) & 1 ? tile[i] : LOWEST; };
    auto largest = [&](auto value) {
      auto early = max(value(2 * r), value(2 * r + 1)), late = max(value(2 * r + 4), value(2 * r + 5));
      UNROLL for (int i = 2 * r + 8; i < SCORES; i += 8) {
        early = max(max(early, value(i)), value(i + 1)), late = max(max(late, value(i + 4)), value(i + 5));
      }
      return max(early, late);
    };
    if constexpr (INTEGERS) return largest([&](int i) { return int(bits(i)); });
    else return largest([&](int i) { return __uint_as_float(bits(i)); });
  }

  // The way that suits any tile: masks the scores, raises the tops, and leaves score - top in place of each product.
  template <class TileMask>
  DEVICE void subtract_tops(u32 (&tile)[SCORES], const float (&factor)[2], const TileMask& mask) {
    UNROLL for (int i = 0; i < SCORES; ++i) {
      tile[i] = __float_as_uint(__fmul_rn(product<INTEGERS>(tile[i]), factor[row_of(i)]));
    }
    mask.apply(tile);
    UNROLL for (int i = 0; i < SCORES; ++i) top[row_of(i)] = max_nan(top[row_of(i)], __uint_as_float(tile[i]));
    top[0] = max_over<4>(top[0]), top[1] = max_over<4>(top[1]);
    const float base[2] = {finite_top(0), finite_top(1)};
    UNROLL for (int i = 0; i < SCORES; ++i) {
      const float difference = __uint_as_float(tile[i]) - base[row_of(i)];
      // The weight of -128 is exactly zero.
      if constexpr (INTEGERS) tile[i] = rounded(fmaxf(difference, -128), FIXED_ONE) - ROUNDED_ZERO;
      else tile[i] = __float_as_uint(difference);
    }
  }
};
