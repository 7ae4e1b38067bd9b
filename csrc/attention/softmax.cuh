// The running softmax over key tiles.
//
// A thread holds two query rows, eight apart. Of every 8 keys it has keys 2t and 2t + 1, t being its lane in the
// quad, so score i belongs to row i / 2 % 2.
#pragma once
#include "ptx/warp.cuh"

DEVICE constexpr int row_of(int score) { return score / 2 % 2; }
// Counted from the thread's first key of the tile.
DEVICE constexpr int key_of(int score) { return score / 4 * 8 + score % 2; }

// PRODUCT is the type of the operands that made the scores, and WEIGHT the type in which the weights multiply V.
template <int KEYS, Dtype PRODUCT, Dtype WEIGHT>
struct Softmax {
  static constexpr int SCORES = KEYS / 2, WEIGHT_WORDS = SCORES * bytes_of(WEIGHT) / 4;

  // A weight is 2^SHIFT * exp(score - top), and `top` may lag the row's maximum by SLACK before it is raised.
  // FP8 and fp16 weights then reach the top of their range. bf16 weights stay small, so that no sum of finite
  // values overflows.
  static constexpr float SHIFT = WEIGHT == Dtype::bf16 ? -32 : 7;
  static constexpr float SLACK = (WEIGHT == Dtype::e4m3 ? 1.8f : 8.f) * LN_2;
  // From here on one fused multiply-add no longer cancels the largest score against `top` well enough.
  static constexpr float LARGE = 0x1p14f;

  float top[2] = {-infinity(), -infinity()};
  float sum[2] = {0, 0};  // this thread's part. FP8 weights are summed by the tensor cores instead, once rounded
  float decay[2];         // if `raised`, what the last step asks earlier results to be multiplied by
  bool raised;

  // Replaces a tile of products by their weights, then calls `done`, in the same basic block so that its work fills
  // the gaps between the exponentials. score = product * factor. If `masked`, a row sees its first visible(row) keys.
  template <class Visible, class Done>
  DEVICE void step(u32 (&tile)[SCORES], const float (&factor)[2], bool masked, Visible visible, Done done) {
    raised = false;
    if (!masked && track_products(tile, factor)) {
      float slope[2], offset[2];
      UNROLL for (int r = 0; r < 2; ++r) slope[r] = factor[r] * LOG2_E, offset[r] = fmaf(top[r], -LOG2_E, SHIFT);
      exponentiate(tile, [&](int i) { return fmaf(product(tile[i]), slope[row_of(i)], offset[row_of(i)]); });
      done();
    } else {
      float score[SCORES], best[2] = {-infinity(), -infinity()}, base[2];
      const int first_key = 2 * quad_lane(), limit[2] = {visible(0) - first_key, visible(1) - first_key};
      UNROLL for (int i = 0; i < SCORES; ++i) {
        const int r = row_of(i);
        score[i] = key_of(i) < limit[r] ? __fmul_rn(product(tile[i]), factor[r]) : -infinity();
        best[r] = fmaxf(best[r], score[i]);
      }
      raise(best);
      UNROLL for (int r = 0; r < 2; ++r) base[r] = finite_top(r);
      exponentiate(tile, [&](int i) { return fmaf(score[i] - base[row_of(i)], LOG2_E, SHIFT); });
      done();
    }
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

  // What takes a result that is relative to an earlier top to the present one.
  DEVICE float decay_since(int r, float earlier_top) const { return fast_exp2((earlier_top - finite_top(r)) * LOG2_E); }

  DEVICE float log_sum_exp(int r, float total) const { return fmaf(log2f(total * exp2f(-SHIFT)), LN_2, top[r]); }

 private:
  static DEVICE float product(u32 bits) { return PRODUCT == Dtype::int8 ? float(int(bits)) : __uint_as_float(bits); }

  // A row that has seen no key has no maximum, and all its weights are exp(-inf - 0).
  DEVICE float finite_top(int r) const { return top[r] == -infinity() ? 0 : top[r]; }

  static DEVICE float largest_product(const u32 (&tile)[SCORES], int r) {
    if constexpr (PRODUCT == Dtype::int8) {
      int best = max(int(tile[2 * r]), int(tile[2 * r + 1]));
      UNROLL for (int i = 2 * r + 4; i < SCORES; i += 4) best = max(max(best, int(tile[i])), int(tile[i + 1]));
      return best;
    } else {
      float even = product(tile[2 * r]), odd = product(tile[2 * r + 1]);
      UNROLL for (int i = 2 * r + 4; i < SCORES; i += 4) {
        even = fmaxf(even, product(tile[i])), odd = fmaxf(odd, product(tile[i + 1]));
      }
      return fmaxf(even, odd);
    }
  }

  // Keeps `top` within SLACK of an unmasked tile, given factors that are not negative. Most tiles change nothing, and
  // cost one vote. Declines, for the whole warp, if a top is LARGE.
  DEVICE bool track_products(const u32 (&tile)[SCORES], const float (&factor)[2]) {
    const float best[2] = {largest_product(tile, 0) * factor[0], largest_product(tile, 1) * factor[1]};
    const bool exceeded = fmaxf(best[0] - top[0], best[1] - top[1]) > SLACK;
    if (!any_lane(exceeded | (fmaxf(fabsf(top[0]), fabsf(top[1])) >= LARGE))) return true;
    if (any_lane(fmaxf(fabsf(fmaxf(best[0], top[0])), fabsf(fmaxf(best[1], top[1]))) >= LARGE)) return false;
    raise(best);
    return true;
  }

  DEVICE void raise(const float (&best)[2]) {
    raised = true;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float earlier = top[r];
      top[r] = max_over<4>(fmaxf(earlier, best[r]));
      decay[r] = decay_since(r, earlier);
      sum[r] *= decay[r];
    }
  }

  template <class Exponent>
  DEVICE void exponentiate(u32 (&tile)[SCORES], Exponent exponent) {
    UNROLL for (int i = 0; i < SCORES; ++i) {
      const float weight = fast_exp2(exponent(i));
      if constexpr (WEIGHT != Dtype::e4m3) sum[row_of(i)] += weight;
      tile[i] = __float_as_uint(weight);
    }
  }
};
