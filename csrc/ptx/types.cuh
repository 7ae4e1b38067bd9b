// Names that all device code uses. No toolkit header is available.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// ARCH is the card whose kernels these are. They may be compiled for a later one, which then stands in for it.
constexpr bool HOPPER = ARCH == 90, HAS_FP8 = ARCH >= 89;

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum class Dtype { none, boolean, int8, e4m3, e5m2, fp16, bf16, fp32, fp64 };

__host__ __device__ constexpr int bytes_of(Dtype type) {
  return type == Dtype::fp64 ? 8 : type == Dtype::fp32 ? 4 : type == Dtype::fp16 || type == Dtype::bf16 ? 2 : 1;
}
__host__ __device__ constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

DEVICE int clamp(int x, int lowest, int highest) { return min(max(x, lowest), highest); }

// Divides numbers below 2^31 in two instructions, where the operator takes twenty.
struct Divisor {
  u32 value, multiplier, shift;
};
DEVICE u32 operator/(u32 x, const Divisor& d) { return u64(x) * d.multiplier >> d.shift; }
DEVICE u32 operator%(u32 x, const Divisor& d) { return x - x / d * d.value; }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <int BYTES> struct Unsigned;
template <> struct Unsigned<1> { using Type = u8; };
template <> struct Unsigned<2> { using Type = u16; };
template <> struct Unsigned<4> { using Type = u32; };
template <> struct Unsigned<8> { using Type = u64; };
template <> struct Unsigned<16> { using Type = uint4; };

// Reads memory that no running kernel writes.
template <class T>
DEVICE T load_global(const T* pointer) {
  const auto bits = __ldg(reinterpret_cast<const typename Unsigned<sizeof(T)>::Type*>(pointer));
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

// Keeps the compiler from moving work on these registers across this point: a wgmma's start or its wait, as a rule.
template <class T, int N>
DEVICE void pin(T (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(reinterpret_cast<u32&>(registers[i]))::"memory");
}
