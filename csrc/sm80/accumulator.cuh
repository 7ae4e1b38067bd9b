// A warp's weighted sums of values, laid out like its scores with channels for keys.
//
// GeForce cards multiply twice as fast if they sum in fp16, and Ada's FP8 accumulator truncates. So with C::fp16_sums
// each tile is summed in fp16, from zero, and then added in fp32. To that end each row's weights are scaled by the
// power of two that takes their sum just below 65,504 divided by the largest value that there can be. So nothing can
// overflow, and a tile far below the row's top is as accurate as any other.
#pragma once
#include "attention/result.cuh"
#include "sm80/loader.cuh"
#include "sm80/operands.cuh"

template <class C>
struct Accumulator {
  using Shared = Storage<C>;
  static constexpr bool FP8 = Shared::FP8_VALUES;
  static_assert(C::fp16_sums || !FP8);
  static constexpr Dtype WEIGHT = C::fp16_sums && !FP8 ? Dtype::fp16 : C::value_type;
  // FP8 outputs are divided by the sum of the rounded weights. The tensor cores see only those that dropout keeps.
  static constexpr bool SOFTMAX_ROUNDS = FP8 && C::dropout;
  // Weights that are going to be scaled may have any size, and those of bf16 leave the values most room.
  static constexpr Dtype RANGE = C::fp16_sums && !SOFTMAX_ROUNDS ? Dtype::bf16 : WEIGHT;
  using RowSoftmax = Softmax<C::keys, Shared::INTEGER_SCORES, RANGE, true, SOFTMAX_ROUNDS && C::unrounded_sums>;
  using Packing = Softmax<C::keys, false, WEIGHT, true>;
  static constexpr int STEPS = Packing::WEIGHT_WORDS / 4;

  // A band's weights, as the A operand.
  struct Weights {
    u32 words[Packing::WEIGHT_WORDS];
    float unit[2];  // what each row's fp16 sums are worth

    DEVICE const u32 (&operator[](int step) const)[4] { return reinterpret_cast<const u32(&)[4]>(words[4 * step]); }
  };

  float sum[C::bands][C::value_dim / 2] = {};
  float kept[C::bands][2] = {};  // the sums of FP8 weights

  DEVICE void rescale(int b, const float (&decay)[2]) {
    UNROLL for (int i = 0; i < C::value_dim / 2; ++i) sum[b][i] *= decay[row_of(i)];
    if constexpr (FP8) kept[b][0] *= decay[0], kept[b][1] *= decay[1];
  }

  static DEVICE void round(u32 (&tile)[C::keys / 2], const float* value_scales, Weights& weights) {
    if constexpr (C::fp16_sums) scale(tile, value_scales, weights.unit);
    Packing::pack_weights(tile, weights.words);
  }

  DEVICE void add(const Weights (&weights)[C::bands], typename Shared::Values& values) {
    const OperandLoader<typename Shared::Values, !FP8> loader(values);
    auto load = [&](u32(&v)[4], int step, int channel) {
      if constexpr (FP8) loader(v, channel, 32 * step);
      else loader(v, 16 * step, 2 * channel);
    };
    if constexpr (C::fp16_sums) {
      UNROLL for (int channel = 0; channel < C::value_dim; channel += 16) {
        u32 halves[C::bands][2][2] = {}, v[4];
        UNROLL for (int step = 0; step < STEPS; ++step) {
          load(v, step, channel);
          UNROLL for (int i = 0; i < 2 * C::bands; ++i) {
            mma_16x8_in_fp16<WEIGHT>(halves[i / 2][i % 2], weights[i / 2][step], {v[i % 2 * 2], v[i % 2 * 2 + 1]});
          }
        }
        UNROLL for (int i = 0; i < 8 * C::bands; i += 2) {
          const int b = i / 8, r = row_of(i);
          const float2 x = unpack<Dtype::fp16>(halves[b][i / 4 % 2][r]);
          float* total = sum[b] + channel / 2 + i % 8;
          total[0] = fmaf(x.x, weights[b].unit[r], total[0]), total[1] = fmaf(x.y, weights[b].unit[r], total[1]);
        }
      }
      UNROLL for (int b = 0; FP8 && b < C::bands; ++b) add_weights(weights[b], kept[b]);
    } else {
      UNROLL for (int step = 0; step < STEPS; ++step) {
        UNROLL for (int channel = 0; channel < C::value_dim; channel += 16) {
          u32 v[4];
          load(v, step, channel);
          UNROLL for (int i = 0; i < 2 * C::bands; ++i) {
            float* c = sum[i / 2] + channel / 2 + i % 2 * 4;
            mma_16x8x16<WEIGHT>(c[0], c[1], c[2], c[3], weights[i / 2][step], {v[i % 2 * 2], v[i % 2 * 2 + 1]});
          }
        }
      }
    }
  }

  DEVICE WeightSums weight_sums(int b, const RowSoftmax& softmax) const {
    WeightSums sums;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float of_softmax = sum_over<4>(softmax.sum[r]);
      sums.kept[r] = kept[b][r], sums.all[r] = FP8 && !SOFTMAX_ROUNDS ? kept[b][r] : of_softmax;
      sums.unrounded[r] = SOFTMAX_ROUNDS ? sum_over<4>(softmax.unrounded[r]) : of_softmax;
    }
    return sums;
  }

 private:
  // A row's weights add up to less than the inverse of this. It allows for their rounding, and for that of the sums.
  static constexpr float DEMAND = FP8 ? 0x1p-7f : Shared::SCALED_VALUES ? 0.505f : 1.01f;

  static DEVICE void scale(u32 (&tile)[C::keys / 2], const float* value_scales, float (&unit)[2]) {
    auto multiply = [&](int i, float x) { tile[i] = __float_as_uint(__uint_as_float(tile[i]) * x); };
    if constexpr (Shared::SCALED_VALUES) {
      const float2* own = reinterpret_cast<const float2*>(value_scales) + quad_lane();
      UNROLL for (int i = 0; i < C::keys / 2; i += 2) multiply(i, own[i / 4 * 4].x), multiply(i + 1, own[i / 4 * 4].y);
    }
    float total[2] = {-0.f, -0.f}, gain[2];
    UNROLL for (int i = 0; i < C::keys / 2; ++i) total[row_of(i)] += __uint_as_float(tile[i]);
    UNROLL for (int r = 0; r < 2; ++r) {
      const u32 above = (__float_as_uint(sum_over<4>(total[r]) * DEMAND) & 0x7f800000) + (1 << 23);
      gain[r] = __uint_as_float((254u << 23) - above);
      unit[r] = __uint_as_float(above) * (Shared::SCALED_VALUES ? SCALED_VALUE_UNIT : 1);
    }
    UNROLL for (int i = 0; i < C::keys / 2; ++i) multiply(i, gain[row_of(i)]);
  }

  static DEVICE void add_weights(const Weights& weights, float (&totals)[2]) {
    const u32 ones[2] = {0x38383838, 0x38383838};
    u32 halves[2] = {};
    UNROLL for (int step = 0; step < STEPS; ++step) mma_16x8_in_fp16<WEIGHT>(halves, weights[step], ones);
    UNROLL for (int r = 0; r < 2; ++r) totals[r] = fmaf(unpack<Dtype::fp16>(halves[r]).x, weights.unit[r], totals[r]);
  }
};
