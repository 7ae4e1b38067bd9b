// Softcap and ALiBi. Each rewrites a thread's products as floats, and leaves the factor that makes scores of them.
#pragma once
#include "attention/fragment.cuh"

struct Terms {
  const float* slopes;
  i64 slope_batch_stride, slope_head_stride;
  float softcap, inverse_softcap;

  DEVICE float slope(int sequence, int head) const {
    return __ldg(slopes + sequence * slope_batch_stride + head * slope_head_stride);
  }

  // `removed` is what each row's scores lack, if OFFSET.
  template <bool INTEGERS, bool OFFSET, int SCORES>
  DEVICE void cap(u32 (&tile)[SCORES], float (&factor)[2], const float (&removed)[2]) const {
    UNROLL for (int i = 0; i < SCORES; ++i) {
      const int r = row_of(i);
      const float x = product<INTEGERS>(tile[i]) * (factor[r] * inverse_softcap);
      tile[i] = __float_as_uint(fast_tanh(OFFSET ? x + removed[r] * inverse_softcap : x));
    }
    factor[0] = factor[1] = softcap;
  }
};

// `distance` runs from the tile's first key to the key that the thread's first row is aligned with.
template <bool INTEGERS, int SCORES>
DEVICE void add_alibi(u32 (&tile)[SCORES], float (&factor)[2], float slope, int distance) {
  const float own = distance - 2 * quad_lane();
  UNROLL for (int i = 0; i < SCORES; ++i) {
    const int r = row_of(i);
    // The second row has the biases of the first, eight keys later, and the compiler shares them.
    const float bias = __fmul_rn(-slope, fabsf(own + float(8 * r - key_of(i))));
    tile[i] = __float_as_uint(fmaf(product<INTEGERS>(tile[i]), factor[r], bias));
  }
  factor[0] = factor[1] = 1;
}
