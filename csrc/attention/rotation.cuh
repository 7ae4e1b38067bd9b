// The Hadamard rotation that Q and K get before they are rounded to 8 bits (`rotation` in meta/quantized.py).
//
// The matrix is a Kronecker product. Its 16x16 factor is applied by the tensor cores, exactly, since its entries are
// powers of two; the other factor only adds and subtracts values that one thread holds.
#pragma once
#include "attention/quantized.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

// Small enough that the rotation of a difference of finite rows is finite.
constexpr float ROTATION_ENTRY = 0x1p-8f;

// The sign of an entry of the 16x16 factor.
DEVICE constexpr bool is_negative(u32 from, u32 to) { return 0x6996 >> ((from & to) ^ (from & from >> 1 & 0b101)) & 1; }

// The factor times 16 fp32 channels, which 16 adjacent lanes hold.
DEVICE float rotate_lanes(float x) {
  const u32 channel = lane() % 16;
  x *= is_negative(channel, 0) ? -ROTATION_ENTRY : ROTATION_ENTRY;
  UNROLL for (int step = 1; step < 16; step *= 2) x = __shfl_xor_sync(WHOLE_WARP, x, step) + (channel & step ? -x : x);
  return x;
}

// Word K of the factor's B fragment for one HALF of its columns. They are dealt to the halves so that a thread ends
// up with four adjacent channels.
template <Dtype TYPE, int HALF, int K>
DEVICE u32 factor_word(u32 lane) {
  auto negative_lanes = [](int element) {
    u32 lanes = 0;
    for (u32 l = 0; l < 32; ++l) {
      const u32 from = 8 * K + l % 4 * 2 + element, to = l / 8 * 4 + 2 * HALF + l / 4 % 2;
      lanes |= u32(is_negative(from, to)) << l;
    }
    return lanes;
  };
  constexpr u32 LOW = negative_lanes(0), HIGH = negative_lanes(1);
  return pack<TYPE>(ROTATION_ENTRY, ROTATION_ENTRY) | (LOW >> lane & 1) << 15 | HIGH >> lane << 31;
}

// Sixteen rotated rows, held by a warp: x[r][b][i] is channel 16b + 4t + i of row g + 8r, for lane t of quad g.
template <Dtype TYPE, int DIM>
struct RotatedRows {
  static constexpr int BLOCKS = DIM / 16;
  static_assert(DIM % 64 == 0);
  static constexpr int MIXED = DIM % 128 ? 64 : 128;  // channels that the rotation mixes with each other
  // Takes x to the orthonormal rotation's units.
  static constexpr float UNIT = (MIXED == 64 ? 0.125f : 0.08838834764831845f) / ROTATION_ENTRY;
  static constexpr float LEAST_RANGE = SMALLEST_RANGE / UNIT;

  float x[2][BLOCKS][4];

  // `load(b, a)` gives channels 16b onward as an A fragment. `start(b)` is added to the thread's four channels of
  // that block once the 16x16 factor has been applied.
  template <class Load, class Start>
  DEVICE RotatedRows(Load load, Start start) {
    const u32 l = lane();
    const u32 factor[2][2] = {{factor_word<TYPE, 0, 0>(l), factor_word<TYPE, 0, 1>(l)},
                              {factor_word<TYPE, 1, 0>(l), factor_word<TYPE, 1, 1>(l)}};
    UNROLL for (int b = 0; b < BLOCKS; ++b) {
      u32 a[4];
      load(b, a);
      const float4 first = start(b);
      float(&upper)[4] = x[0][b], (&lower)[4] = x[1][b];
      upper[0] = lower[0] = first.x, upper[1] = lower[1] = first.y;
      upper[2] = lower[2] = first.z, upper[3] = lower[3] = first.w;
      mma_16x8x16<TYPE>(upper[0], upper[1], lower[0], lower[1], a, factor[0]);
      mma_16x8x16<TYPE>(upper[2], upper[3], lower[2], lower[3], a, factor[1]);
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      UNROLL for (int i = 0; i < 4; ++i) mix_blocks(r, i);
    }
  }

  // The largest magnitude among this thread's channels of row r, and at least the smallest range.
  DEVICE float range(int r) const {
    float largest = LEAST_RANGE;
    UNROLL for (int c = 0; c < 4 * BLOCKS; ++c) largest = max_nan(largest, fabsf(x[r][c / 4][c % 4]));
    return largest;
  }

  // Rounds row r so that `range` becomes the largest code, and returns the scale. Padding becomes zero. With SATURATE
  // the row need not have counted towards the range.
  template <Dtype CODE, bool SATURATE = false>
  DEVICE float quantize(int r, float range, u32 (&words)[BLOCKS], bool exists = true) const {
    constexpr float LIMIT = CODE == Dtype::int8 ? INT8_LIMIT : FP8_LIMIT;
    const float factor = exists ? __fdividef(LIMIT, range) : 0;
    UNROLL for (int b = 0; b < BLOCKS; ++b) {
      float y[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        y[i] = !SATURATE ? x[r][b][i] : isfinite(x[r][b][i]) ? fminf(fmaxf(x[r][b][i], -range), range) : 0;
      }
      if constexpr (CODE == Dtype::int8) words[b] = pack_int8(y, factor);
      else words[b] = pack_e4m3(y[0] * factor, y[1] * factor, y[2] * factor, y[3] * factor);
    }
    return range * (UNIT / LIMIT);
  }

 private:
  DEVICE void mix_blocks(int r, int i) {
    UNROLL for (int b = 3; b < BLOCKS; b += 4) x[r][b][i] = -x[r][b][i];
    UNROLL for (int step = 1; step < MIXED / 16; step *= 2) {
      UNROLL for (int b = 0; b < BLOCKS; ++b) {
        if (b & step) continue;
        const float first = x[r][b][i], second = x[r][b + step][i];
        x[r][b][i] = first + second, x[r][b + step][i] = first - second;
      }
    }
  }
};

// A thread's channels of an fp32 vector, as word i of the A fragment of channels 16b onward has them.
struct VectorFragment {
  const float* vector;
  int channels;

  DEVICE float2 operator()(int b, int i) const {
    const float2* own = reinterpret_cast<const float2*>(vector) + quad_lane();
    return 16 * b + i / 2 * 8 < channels ? own[8 * b + i / 2 * 4] : float2{};
  }
};

// A thread's two rows, which `load` gives as for RotatedRows, times such a vector.
template <Dtype TYPE, int DIM, class Load>
DEVICE float2 times_vector(Load load, const float* vector, int channels) {
  const VectorFragment pair{vector, channels};
  float sum[2] = {0, 0};
  UNROLL for (int b = 0; b < DIM / 16; ++b) {
    u32 a[4];
    load(b, a);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 x = unpack<TYPE>(a[i]), y = pair(b, i);
      sum[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, sum[i % 2]));
    }
  }
  return {sum_over<4>(sum[0]), sum_over<4>(sum[1])};
}

// The same for rows that are rotated INT8 already. codes(r, b) is a word with the thread's channels of block b.
template <int DIM, class Codes>
DEVICE float2 codes_times_vector(Codes codes, const float* vector, int channels) {
  const VectorFragment pair{vector, channels};
  // The vector is rotated too, as two rows: its leading bits, and the rest.
  auto split = [&](int b, u32(&a)[4]) {
    UNROLL for (int i = 0; i < 4; i += 2) {
      const float2 y = pair(b, i), leading = unpack<Dtype::bf16>(a[i] = pack<Dtype::bf16>(y.x, y.y));
      a[i + 1] = pack<Dtype::bf16>(y.x - leading.x, y.y - leading.y);
    }
  };
  const RotatedRows<Dtype::bf16, DIM> parts(split, [](int) { return float4{}; });
  float sum[2] = {0, 0};
  UNROLL for (int i = 0; i < DIM / 8; ++i) {
    const int b = i / 2, r = i % 2;
    const u32 word = codes(r, b);
    UNROLL for (int c = 0; c < 4; ++c) {
      sum[r] += static_cast<signed char>(word >> 8 * c) * ((parts.x[0][b][c] + parts.x[1][b][c]) * parts.UNIT);
    }
  }
  return {sum_over<4>(sum[0]), sum_over<4>(sum[1])};
}
