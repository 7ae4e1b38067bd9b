// Names that all device code uses. No toolkit header is available.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum class Dtype { none, boolean, int8, e4m3, fp16, bf16, fp32, fp64 };

__host__ __device__ constexpr int bytes_of(Dtype type) {
  return type == Dtype::fp64 ? 8 : type == Dtype::fp32 ? 4 : type == Dtype::fp16 || type == Dtype::bf16 ? 2 : 1;
}
__host__ __device__ constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

DEVICE int clamp(int x, int lowest, int highest) { return min(max(x, lowest), highest); }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Reads memory that no running kernel writes.
template <class T>
DEVICE T load_global(const T* pointer) {
  auto as = [&](auto word) {
    word = __ldg(reinterpret_cast<const decltype(word)*>(pointer));
    T value;
    memcpy(&value, &word, sizeof(T));
    return value;
  };
  if constexpr (sizeof(T) == 1) return as(u8());
  else if constexpr (sizeof(T) == 2) return as(u16());
  else if constexpr (sizeof(T) == 4) return as(u32());
  else if constexpr (sizeof(T) == 8) return as(uint2());
  else return as(uint4());
}
