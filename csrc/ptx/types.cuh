// Names that all device code uses. No toolkit header is available.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum class Dtype { fp16, bf16, int8, e4m3 };

__host__ __device__ constexpr int bytes_of(Dtype type) { return type == Dtype::fp16 || type == Dtype::bf16 ? 2 : 1; }
__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
