// Warp-wide tensor-core instructions, and the loads that feed them (sm80 and newer).
#pragma once
#include "ptx/types.cuh"

// Four 8x8 matrices of 16-bit elements; lane l gives the address of row l % 8 of matrix l / 8.
// Lane t of quad g gets elements 2t and 2t + 1 of each matrix's row g, or of its column g if TRANSPOSED.
template <bool TRANSPOSED = false>
DEVICE void load_matrices(u32 (&m)[4], u32 address) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  }
}

// The reverse of load_matrices. Without Hopper's instruction, each thread stores its own words.
template <bool TRANSPOSED = false>
DEVICE void store_matrices(u32 address, const u32* m) {
  static_assert(HOPPER || !TRANSPOSED);
  if constexpr (!HOPPER) {
    UNROLL for (u32 i = 0, lane = threadIdx.x % 32; i < 4; ++i) {
      const u32 row = __shfl_sync(~0u, address, 8 * i + lane / 4);
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(row + 4 * (lane % 4)), "r"(m[i]) : "memory");
    }
  } else if constexpr (TRANSPOSED) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
  }
}

// c (16x8) += a (16x16) * b (16x8). c0 and c1 lie in the quad's row, c2 and c3 eight rows below.
template <Dtype TYPE>
DEVICE void mma_16x8x16(float& c0, float& c1, float& c2, float& c3, const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(type)                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"               \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (TYPE == Dtype::bf16) MMA("bf16"); else MMA("f16");
#undef MMA
}

// The same for 32 bytes of any type, on the bits of its sums.
template <Dtype TYPE>
DEVICE void mma_16x8(u32* c, const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (TYPE == Dtype::int8) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else if constexpr (TYPE == Dtype::e4m3) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    float* const sums = reinterpret_cast<float*>(c);
    mma_16x8x16<TYPE>(sums[0], sums[1], sums[2], sums[3], a, b);
  }
}

// The same with sums in fp16, a pair for each row. With e4m3 it needs NVRTC 12.8.
template <Dtype TYPE>
DEVICE void mma_16x8_in_fp16(u32 (&c)[2], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(shape, type)                                                          \
  asm("mma.sync.aligned." shape ".row.col.f16." type "." type ".f16"              \
      " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"                          \
      : "+r"(c[0]), "+r"(c[1])                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  static_assert(TYPE == Dtype::e4m3 || TYPE == Dtype::fp16);
  if constexpr (TYPE == Dtype::e4m3) MMA("m16n8k32", "e4m3"); else MMA("m16n8k16", "f16");
#undef MMA
}

// Starts copying BYTES, 4, 8 or 16, to shared memory. It reads only the first `valid`, and writes zeros for the rest.
template <int BYTES>
DEVICE void copy_async(void* shared, const void* global, int valid) {
  const u32 address = shared_address(shared);
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global), "r"(valid) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(global), "r"(valid), "n"(BYTES)
                 : "memory");
  }
}

// The same for all of the BYTES or none, which takes fewer instructions. On Hopper, what is read ONCE is the
// first to leave L2. ptxas can get such a hint wrong (see ColumnCopier), so cards that have not been run get none.
template <int BYTES, bool ONCE>
DEVICE void copy_or_clear(void* shared, const void* global, bool valid) {
#define COPY(level, hint, policy)                                                            \
  asm volatile("{.reg .pred no; .reg .b64 once; setp.eq.u32 no, %2, 0;"                      \
               "createpolicy.fractional.L2::evict_first.b64 once, 1.0;"                      \
               "cp.async." level ".shared.global" hint " [%0], [%1], %3, no" policy ";}"     \
               ::"r"(shared_address(shared)), "l"(global), "r"(u32(valid)), "n"(BYTES) : "memory")
  static_assert(BYTES == 16 || !ONCE);
  if constexpr (ONCE && HOPPER) COPY("cg", ".L2::cache_hint", ", once");
  else if constexpr (BYTES == 16) COPY("cg", "", "");
  else COPY("ca", "", "");
#undef COPY
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of copies. Of a thread's groups, the latest PENDING may still be under way after the wait.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Asks for BYTES from `global` on to be brought into L2.
template <int BYTES>
DEVICE void prefetch(const void* global) {
  UNROLL for (int at = 0; at < BYTES; at += 128) asm volatile("prefetch.global.L2 [%0];" ::"l"(u64(global) + at));
}
