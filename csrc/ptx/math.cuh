// Scalar arithmetic and conversions.
#pragma once
#include "ptx/types.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmaxf and fminf these keep a NaN, so that a scale cannot hide one.
DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <Dtype TYPE>
DEVICE float2 unpack(u32 pair) {
  if constexpr (TYPE == Dtype::bf16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    float2 x;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(x.x), "=f"(x.y)
        : "r"(pair));
    return x;
  }
}

// Two 16-bit floats, the first in the low half. Whatever is too large, infinity too, becomes the largest finite value.
template <Dtype TYPE>
DEVICE u32 pack(float a, float b) {
  u32 pair;
  if constexpr (TYPE == Dtype::bf16) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  } else {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  }
  return pair;
}

DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 word;
  asm("{.reg .b16 low, high;"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// ROUNDED_ZERO plus the integer nearest to x * factor, which must lie within 2^22 of zero. Adding 1.5 * 2^23 leaves
// it in the low bits of a float, at a fraction of the cost of a conversion.
constexpr u32 ROUNDED_ZERO = 0x4b400000;
DEVICE u32 rounded(float x, float factor) { return __float_as_uint(fmaf(x, factor, 0x1.8p23f)); }

// x * factor must lie within INT8's range.
DEVICE u32 pack_int8(const float (&x)[4], float factor) {
  auto pair = [&](int i) { return __byte_perm(rounded(x[i], factor), rounded(x[i + 1], factor), 0x40); };
  return __byte_perm(pair(0), pair(2), 0x5410);
}
