// What a call does to its scores besides masking them. Softcap and ALiBi each rewrite a thread's products as floats,
// and leave the factor that makes scores of them.
#pragma once
#include "attention/fragment.cuh"

// A number for each head of each sequence; 1 if there is no table.
struct HeadTable {
  const float* data;
  i64 batch_stride, head_stride;

  DEVICE float at(int sequence, int head) const {
    return data ? data[sequence * batch_stride + head * head_stride] : 1;
  }
};

struct Terms {
  HeadTable slopes, q_descale, k_descale, v_descale;
  const float* sinks;
  float softcap, inverse_softcap;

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

// `distance` runs from the tile's first key to the key that the thread's first row is aligned with. That of its
// second row lies `step` keys further.
template <bool INTEGERS, int SCORES>
DEVICE void add_alibi(u32 (&tile)[SCORES], float (&factor)[2], const float (&slope)[2], int distance, int step) {
  const float own = distance - 2 * quad_lane();
  UNROLL for (int i = 0; i < SCORES; ++i) {
    const int r = row_of(i);
    // With one slope and a step of 8 the rows have the same biases, and the compiler shares them.
    const float bias = __fmul_rn(-slope[r], fabsf(own + float(step * r - key_of(i))));
    tile[i] = __float_as_uint(fmaf(product<INTEGERS>(tile[i]), factor[r], bias));
  }
  factor[0] = factor[1] = 1;
}
