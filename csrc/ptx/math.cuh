// Scalar arithmetic and conversions.
#pragma once
#include "ptx/types.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
constexpr u32 MINUS_INFINITY = 0xff800000;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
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

// The same for pairs of 16-bit floats.
template <Dtype TYPE>
DEVICE u32 max_pairs(u32 a, u32 b) {
  if constexpr (TYPE == Dtype::bf16) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <Dtype TYPE>
DEVICE u32 min_pairs(u32 a, u32 b) {
  if constexpr (TYPE == Dtype::bf16) asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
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

template <Dtype TYPE>
DEVICE void unpack(uint4 piece, float (&x)[8]) {
  const u32 pairs[4] = {piece.x, piece.y, piece.z, piece.w};
  UNROLL for (int c = 0; c < 8; c += 2) {
    const float2 pair = unpack<TYPE>(pairs[c / 2]);
    x[c] = pair.x, x[c + 1] = pair.y;
  }
}

// Two 16-bit floats, the first in the low half. Whatever is too large becomes infinite.
template <Dtype TYPE>
DEVICE u32 narrow(float a, float b) {
  u32 pair;
  if constexpr (TYPE == Dtype::bf16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  return pair;
}

// To two 16-bit floats, exactly.
template <Dtype TYPE = Dtype::fp16>
DEVICE u32 widen_e4m3(u16 pair) {
  u32 halves;
  if constexpr (HAS_FP8) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else {
    // In fp16's fields a code is 256 times too small. Only that of NaN carries into the exponent's top bit.
    const u32 spread = __byte_perm(pair, 0, 0x1404), sizes = spread >> 1 & 0x3f803f80;
    const u32 small = spread & 0x80008000 | sizes | sizes + 0x00800080 & 0x40004000;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(small), "r"(0x5c005c00));
  }
  const float2 x = unpack<Dtype::fp16>(halves);
  return TYPE == Dtype::fp16 ? halves : narrow<TYPE>(x.x, x.y);
}

// One element of a table or a mask. A bool is worth what it adds to a score.
template <Dtype TYPE>
struct Element {
  typename Unsigned<bytes_of(TYPE)>::Type bits;

  DEVICE float value() const {
    if constexpr (TYPE == Dtype::boolean) return bits ? 0 : -infinity();
    else if constexpr (TYPE == Dtype::fp64) return __longlong_as_double(bits);
    else if constexpr (TYPE == Dtype::fp32) return __uint_as_float(bits);
    else if constexpr (TYPE == Dtype::e4m3) return unpack<Dtype::fp16>(widen_e4m3(bits)).x;
    else if constexpr (TYPE == Dtype::e5m2) return unpack<Dtype::fp16>(bits << 8).x;
    else return unpack<TYPE>(bits).x;
  }
};

// As `narrow`, but whatever is too large, infinity too, becomes the largest finite value.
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

// The nearest finite e4m3, or NaN, for a card with no instruction for it.
DEVICE u32 e4m3_code(float x) {
  const float size = min_nan(fabsf(x), 448);
  // The last bit of this is worth a step of e4m3 at that size, so adding it rounds.
  const float lever = __uint_as_float(__float_as_uint(fmaxf(size, 0x1p-6f)) & 0x7f800000) * 0x1p20f;
  const float rounded = __fadd_rn(__fadd_rn(size, lever), -lever);
  return __float_as_uint(rounded * 0x1p-120f) >> 20 & 0x7f | __float_as_uint(x) >> 24 & 0x80;
}

DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 word;
  if constexpr (HAS_FP8) {
    asm("{.reg .b16 low, high;"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "mov.b32 %0, {low, high};}"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
  } else {
    word = e4m3_code(a) | e4m3_code(b) << 8 | e4m3_code(c) << 16 | e4m3_code(d) << 24;
  }
  return word;
}

// To the nearest INT8. ptxas makes two instructions of these six.
DEVICE u32 pack_nearest(float a, float b, float c, float d) {
  u32 word;
  asm("{.reg .s32 a, b, c, d; .reg .b32 high;"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
      "cvt.pack.sat.s8.s32.b32 high, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, high;}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// Each of the four lowest bits, spread over a byte.
DEVICE u32 bytes_from_bits(u32 bits) {
  u32 bytes;
  asm("prmt.b32 %0, %1, 0, 0xba98;" : "=r"(bytes) : "r"((bits & 15) * 0x10204080));  // copies each byte's top bit
  return bytes;
}

DEVICE float nearest_e4m3(float x) { return unpack<Dtype::fp16>(widen_e4m3(pack_e4m3(x, 0, 0, 0))).x; }

// ROUNDED_ZERO plus the integer nearest to x * factor, which must lie within 2^22 of zero. Adding 1.5 * 2^23 leaves
// it in the low bits of a float, at a fraction of the cost of a conversion.
constexpr u32 ROUNDED_ZERO = 0x4b400000;
DEVICE u32 rounded(float x, float factor) { return __float_as_uint(fmaf(x, factor, 0x1.8p23f)); }

// x * factor must lie within INT8's range.
DEVICE u32 pack_int8(const float (&x)[4], float factor) {
  auto pair = [&](int i) { return __byte_perm(rounded(x[i], factor), rounded(x[i + 1], factor), 0x40); };
  return __byte_perm(pair(0), pair(2), 0x5410);
}
