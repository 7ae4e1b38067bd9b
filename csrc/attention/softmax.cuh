// The running softmax over key tiles.
#pragma once
#include "attention/mask.cuh"

// INTEGERS says how the products are held, and WEIGHT is the type in which the weights multiply V. Unless SUMS, the
// tensor cores sum the weights. UNROUNDED asks for their sum before rounding too, which a backward rebuilds them by.
template <int KEYS, bool INTEGERS, Dtype WEIGHT, bool SUMS, bool UNROUNDED = false>
struct Softmax {
  static constexpr int SCORES = KEYS / 2, WEIGHT_WORDS = SCORES * bytes_of(WEIGHT) / 4;

  // The tensor cores add integer products to ROUNDED_ZERO. Read as a float, the sum is ORIGIN plus the product, so no
  // conversion is needed.
  static constexpr float ORIGIN = INTEGERS ? 0x1.8p23f : 0;

  // A weight is 2^SHIFT * exp(score - top), and `top` may lag the row's maximum until a weight would pass
  // 2^(SHIFT + SLACK). FP8 and fp16 weights then reach the top of their range. bf16 weights stay small, so that no
  // sum of finite values overflows.
  static constexpr float SHIFT = WEIGHT == Dtype::bf16 ? -32 : 7;
  static constexpr float SLACK = WEIGHT == Dtype::e4m3 ? 1.8f : 8.f;
  // One fused multiply-add no longer cancels a LARGE top well enough, nor ORIGIN times a STEEP factor.
  static constexpr float LARGE = 0x1p14f, STEEP = 0.01f;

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
    Exponent exponent = exponent_of(factor);
    const bool holes_left = look(tile, factor, mask, SHIFT + SLACK, exponent, rescale);
    exponentiate(tile, exponent, sum);
    return holes_left;
  }

  // The same with no search for the maximum: the weights' sums show afterwards whether the tops were too low. If a
  // weight is then out of REACH, rescore() must bring the products back. That changes no bit of the other rows.
  template <class TileMask, class Rescale, class Rescore>
  DEVICE void hasty_step(u32 (&tile)[SCORES], const float (&factor)[2], const TileMask& mask, Rescale rescale,
                         Rescore rescore) {
    static_assert(SUMS && WEIGHT != Dtype::e4m3);
    const bool far = fmaxf(fabsf(top[0]), fabsf(top[1])) >= LARGE;
    if (__builtin_expect(!any_lane(mask.general() | mask.has_holes() | far | is_steep(factor)), true)) {
      if (__builtin_expect(try_weights<true>(tile, exponent_of(factor), rescale), true)) return;
      rescore();
    }
    Exponent exponent = exponent_of(factor);
    look(tile, factor, mask, REACH, exponent, rescale);
    try_weights<false>(tile, exponent, rescale);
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

  // FP8 weights that nothing has summed yet are cleared four at a time. Other holes go before the weights are made.
  static constexpr bool LEAVES_HOLES = !SUMS && !UNROUNDED;
  static DEVICE void clear_holes(u32 (&words)[WEIGHT_WORDS], const u32 (&shown)[2]) {
    UNROLL for (int w = 0; w < WEIGHT_WORDS; ++w) words[w] &= bytes_from_bits(shown[w % 2] >> w / 2 * 4);
  }

  // What takes a result that is relative to an earlier top to the present one.
  DEVICE float decay_since(int r, float earlier_top) const { return fast_exp2((earlier_top - finite_top(r)) * LOG2_E); }

  // Of the scores less `base`.
  DEVICE float log_sum_exp(int r, float total, float base = 0) const {
    return fmaf(log2f(total * exp2f(-SHIFT)), LN_2, top[r] - base);
  }

 private:
  static constexpr float REACH = 80;  // fp32 holds the factor that takes a weight of 2^REACH down to 2^SHIFT

  // A weight is 2^(held * slope + offset), where `held` is what a register of the tile reads as.
  struct Exponent {
    float slope[2], offset[2];
  };

  DEVICE Exponent exponent_of(const float (&factor)[2]) const {
    Exponent exponent;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float slope = factor[r] * LOG2_E, offset = fmaf(top[r], -LOG2_E, SHIFT);
      exponent.slope[r] = slope, exponent.offset[r] = INTEGERS ? fmaf(slope, -ORIGIN, offset) : offset;
    }
    return exponent;
  }

  static DEVICE bool is_steep(const float (&factor)[2]) { return INTEGERS && fmaxf(factor[0], factor[1]) > STEEP; }

  // Masks the tile, and raises the top of a row that would have a weight above 2^limit.
  template <class TileMask, class Rescale>
  DEVICE bool look(u32 (&tile)[SCORES], const float (&factor)[2], const TileMask& mask, float limit,
                   Exponent& exponent, Rescale rescale) {
    float(&slope)[2] = exponent.slope, (&offset)[2] = exponent.offset, best[2] = {};
    auto outgrows_top = [&](int r) { return fmaf(best[r], slope[r], offset[r]) > limit; };
    bool general = mask.general() | is_steep(factor), unusual = false, holes = mask.has_holes();
    UNROLL for (int r = 0; r < 2; ++r) {
      best[r] = largest(tile, r);
      unusual |= outgrows_top(r) | (fabsf(top[r]) >= LARGE);
      // Only a positive slope takes a product of -inf to a weight of zero.
      if (!LEAVES_HOLES) general |= holes & (mask.shown[r] != 0) & !(slope[r] > 0);
    }
    if (__builtin_expect(any_lane(unusual | general), false)) {
      const float earlier[2] = {top[0], top[1]};
      const float with_holes[2] = {best[0], best[1]};
      if (holes) {
        UNROLL for (int r = 0; r < 2; ++r) best[r] = largest(tile, r, mask.shown[r]) - (mask.shown[r] ? 0 : infinity());
      }
      float raised[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        auto score = [&](float held) { return (held - ORIGIN) * factor[r]; };
        best[r] = max_over<4>(best[r]), raised[r] = fmaxf(score(best[r]), top[r]);
        general |= (fabsf(raised[r]) >= LARGE) | (holes & (score(with_holes[r]) + HIDES > raised[r] - 200));
      }
      if (any_lane(general)) {
        subtract_tops(tile, factor, mask);
        holes = false;
        // Times zero, an infinite factor or top makes a NaN of the whole row.
        UNROLL for (int r = 0; r < 2; ++r) {
          slope[r] = fmaf(factor[r], 0, LOG2_E), offset[r] = fmaf(finite_top(r), 0, SHIFT);
        }
      } else {
        // A row that moved because its neighbour had to would round differently for a later query's sake. FP8 rows
        // do so all the same: with so little slack, it spares them many steps like this one.
        UNROLL for (int r = 0; r < 2; ++r) top[r] = WEIGHT == Dtype::e4m3 || outgrows_top(r) ? raised[r] : top[r];
        exponent = exponent_of(factor);
      }
      decay_from(earlier, rescale);
    }
    if (!LEAVES_HOLES && holes) {
      hide<MINUS_INFINITY>(tile, mask.shown);
      UNROLL for (int r = 0; r < 2; ++r) {
        if (mask.shown[r] == 0) slope[r] = 1, offset[r] = -infinity();
      }
    }
    return LEAVES_HOLES && holes;
  }

  DEVICE void exponentiate(u32 (&tile)[SCORES], const Exponent& exponent, float (&sums)[2]) {
    UNROLL for (int i = 0; i < SCORES; ++i) {
      const int r = row_of(i);
      float weight = fast_exp2(fmaf(__uint_as_float(tile[i]), exponent.slope[r], exponent.offset[r]));
      if (UNROUNDED) unrounded[r] += weight;
      if (SUMS && WEIGHT == Dtype::e4m3) weight = nearest_e4m3(weight);
      // With no chain through the loop, ptxas does all else before the first exponential instead of between them.
      if (SUMS) sums[r] += weight;
      else if (!UNROUNDED && i % 4 == 0) sums[0] += weight;
      tile[i] = __float_as_uint(weight);
    }
  }

  // Makes the weights, then raises the top of each row whose weights add up to too much, and scales them down.
  template <bool MAY_FAIL, class Rescale>
  DEVICE bool try_weights(u32 (&tile)[SCORES], const Exponent& exponent, Rescale rescale) {
    float added[2] = {-0.f, -0.f};
    exponentiate(tile, exponent, added);
    if (__builtin_expect(any_lane(fmaxf(added[0], added[1]) > exp2f(SHIFT + SLACK)), false)) {
      if (MAY_FAIL && any_lane(fmaxf(added[0], added[1]) > exp2f(REACH))) return false;
      pin(tile);  // or the compiler keeps the tile twice, as floats and as words
      const float earlier[2] = {top[0], top[1]};
      UNROLL for (int r = 0; r < 2; ++r) {
        const float growth = __log2f(max_over<4>(largest<false>(tile, r))) - SHIFT;
        if (max_over<4>(added[r]) > exp2f(SHIFT + SLACK)) top[r] = fmaf(growth, LN_2, top[r]);
      }
      decay_from(earlier, [&](const float(&decay)[2]) {
        UNROLL for (int i = 0; i < SCORES; ++i) tile[i] = __float_as_uint(__uint_as_float(tile[i]) * decay[row_of(i)]);
        added[0] *= decay[0], added[1] *= decay[1];
        rescale(decay);
      });
    }
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  template <class Rescale>
  DEVICE void decay_from(const float (&earlier_tops)[2], Rescale rescale) {
    const float decay[2] = {decay_since(0, earlier_tops[0]), decay_since(1, earlier_tops[1])};
    sum[0] *= decay[0], sum[1] *= decay[1];
    if (UNROUNDED) unrounded[0] *= decay[0], unrounded[1] *= decay[1];
    rescale(decay);
  }

  // A row that has seen no key has no maximum, and all its weights are exp(-inf - 0).
  DEVICE float finite_top(int r) const { return top[r] == -infinity() ? 0 : top[r]; }

  // Integer products are held as positive floats, which compare AS_INTEGERS in half as many instructions.
  template <bool AS_INTEGERS = INTEGERS>
  static DEVICE float largest(const u32 (&tile)[SCORES], int r, u32 shown = ~0u) {
    auto bits = [&](int i) { return shown >> bit_of(i) & 1 ? tile[i] : MINUS_INFINITY; };
    auto among = [&](auto value) {
      auto early = max(value(2 * r), value(2 * r + 1)), late = max(value(2 * r + 4), value(2 * r + 5));
      UNROLL for (int i = 2 * r + 8; i < SCORES; i += 8) {
        early = max(max(early, value(i)), value(i + 1)), late = max(max(late, value(i + 4)), value(i + 5));
      }
      return max(early, late);
    };
    if constexpr (AS_INTEGERS) return __uint_as_float(among([&](int i) { return int(bits(i)); }));
    else return among([&](int i) { return __uint_as_float(bits(i)); });
  }

  // The way that suits any tile: masks the scores, raises the tops, and leaves score - top in place of each product.
  template <class TileMask>
  DEVICE void subtract_tops(u32 (&tile)[SCORES], const float (&factor)[2], const TileMask& mask) {
    UNROLL for (int i = 0; i < SCORES; ++i) {
      tile[i] = __float_as_uint(__fmul_rn(__uint_as_float(tile[i]) - ORIGIN, factor[row_of(i)]));
    }
    mask.apply(tile);
    UNROLL for (int i = 0; i < SCORES; ++i) top[row_of(i)] = max_nan(top[row_of(i)], __uint_as_float(tile[i]));
    top[0] = max_over<4>(top[0]), top[1] = max_over<4>(top[1]);
    const float base[2] = {finite_top(0), finite_top(1)};
    UNROLL for (int i = 0; i < SCORES; ++i) add_to(tile[i], -base[row_of(i)]);
  }
};
