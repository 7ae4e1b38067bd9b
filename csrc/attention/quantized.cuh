// The quantized forms of K and V, as meta/quantized.py defines them.
#pragma once
#include "ptx/types.cuh"

constexpr int KEY_BLOCK = 128;
constexpr float INT8_LIMIT = 127, FP8_LIMIT = 448, SMALLEST_RANGE = 1e-30f;

__host__ __device__ constexpr int stored_width(int dim) { return ceil_div(dim, 64) * 64; }

struct QuantizedKeys {
  char* data;
  float *scale, *mean;
};

struct QuantizedValues {
  char* data;
  float *scale, *center;
};
