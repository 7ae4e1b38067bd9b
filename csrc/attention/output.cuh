// From a thread's weighted sums to two rows of the output.
#pragma once
#include "attention/quantized.cuh"
#include "attention/softmax.cuh"

// Divides each row by the sum of its weights. A row without weights becomes zero.
template <int DIM>
DEVICE void normalize(float* sum, const float (&weight)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const float inverse = weight[r] == 0 ? 0 : __fdividef(1, weight[r]);
    // Adding x * 0 turns an infinite x into NaN, which the saturating store does not hide.
    UNROLL for (int i = 0; i < DIM / 2; ++i) {
      if (row_of(i) == r) sum[i] = fmaf(sum[i], inverse, sum[i] * 0);
    }
  }
}

// Takes normalized rows of FP8 values back to V's units.
template <int DIM>
DEVICE void dequantize(float* rows, const float (&weight)[2], const QuantizedValues& values, i64 kv_batch_head) {
  const float2* scales = reinterpret_cast<const float2*>(values.scale + kv_batch_head * DIM) + quad_lane();
  const float2* centers = reinterpret_cast<const float2*>(values.center + kv_batch_head * DIM) + quad_lane();
  UNROLL for (int i = 0; i < DIM / 2; i += 2) {
    const float2 scale = scales[i / 4 * 4], center = centers[i / 4 * 4];
    if (weight[row_of(i)] == 0) continue;
    rows[i] = fmaf(rows[i], scale.x, center.x), rows[i + 1] = fmaf(rows[i + 1], scale.y, center.y);
  }
}

// Saturates, because rounded weights can lift an average of the largest finite values just past them.
template <Dtype TYPE, int DIM>
DEVICE void store_row(char* destination, const float* rows, int r, bool wanted) {
  u32 words[DIM / 8];
  UNROLL for (int w = 0; w < DIM / 8; ++w) words[w] = pack<TYPE>(rows[4 * w + 2 * r], rows[4 * w + 2 * r + 1]);
  store_quad_row(destination, words, wanted);
}
