// From a thread's weighted sums to two rows of the output.
#pragma once
#include "attention/fragment.cuh"
#include "attention/quantized.cuh"

// x * factor, or NaN if `witness` is infinite, which the saturating store would hide.
DEVICE float scaled(float x, float factor, float witness) { return fmaf(x, factor, witness * 0); }

template <int DIM>
DEVICE void scale_rows(float* sum, const float (&factor)[2]) {
  UNROLL for (int i = 0; i < DIM / 2; ++i) sum[i] = scaled(sum[i], factor[row_of(i)], sum[i]);
}

// Takes rows of FP8 values, whose probabilities add up to `mass`, back to V's units.
template <int DIM>
DEVICE void dequantize(float* rows, const float (&mass)[2], const QuantizedValues& values, i64 head, int channels) {
  const float2* scales = reinterpret_cast<const float2*>(values.scale + head * channels) + quad_lane();
  const float2* centers = reinterpret_cast<const float2*>(values.center + head * channels) + quad_lane();
  UNROLL for (int i = 0; i < DIM / 2; i += 2) {
    float2 scale = {}, center = {};
    if (i / 4 * 8 < channels) scale = scales[i / 4 * 4], center = centers[i / 4 * 4];
    rows[i] = fmaf(rows[i], scale.x, center.x * mass[row_of(i)]);
    rows[i + 1] = fmaf(rows[i + 1], scale.y, center.y * mass[row_of(i)]);
  }
}

// Joins a sink to a row's lse, and returns the share of the probability that is left for its keys.
DEVICE float add_sink(float& lse, float sink) {
  if (sink == -infinity()) return 1;
  const float smaller = __expf(-fabsf(lse - sink)), share = __fdividef(sink > lse ? smaller : 1, 1 + smaller);
  lse = fmaxf(lse, sink) + __logf(1 + smaller);
  return share;
}

// Saturates, because rounded weights can lift an average of the largest finite values just past them.
template <Dtype TYPE, int DIM>
DEVICE void store_row(char* destination, const float* rows, int r, int channels) {
  u32 words[DIM / 8];
  UNROLL for (int w = 0; w < DIM / 8; ++w) words[w] = pack<TYPE>(rows[4 * w + 2 * r], rows[4 * w + 2 * r + 1]);
  store_quad_row(destination, words, channels / 8);
}
