// Hopper's warpgroup-wide matrix products (sm90a).
#pragma once
#include "ptx/types.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING of the committed groups are still running.
template <int PENDING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// For sums that a wgmma overwrites. The compiler may fill undefined ones with any value, which then has to stay alive.
template <int N>
DEVICE void claim(u32 (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "=r"(registers[i]));
}

template <int REGISTERS>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

template <int REGISTERS>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// An operand in shared memory, in rows of SPAN bytes that are swizzled at that width.
struct Operand {
  u32 low, high;

  // PANEL_BYTES is the distance to the next SPAN bytes of a row, which only a transposed operand needs.
  template <int SPAN, int PANEL_BYTES = 16>
  static DEVICE Operand at(const void* tile) {
    static_assert(SPAN == 64 || SPAN == 128);
    constexpr u32 EIGHT_ROWS = 8 * SPAN / 16, SWIZZLE = SPAN == 128 ? 1 : 2;
    return {(shared_address(tile) & 0x3ffff) / 16 + (PANEL_BYTES / 16 << 16), EIGHT_ROWS | SWIZZLE << 30};
  }
  // Every 8 rows by 16 bytes of it are the same 128 bytes.
  static DEVICE Operand repeating(const void* bytes) { return {(shared_address(bytes) & 0x3ffff) / 16, 0}; }
  // Not swizzled: rows of 16 bytes, one after another, each of which stands for both halves of a product's 32.
  static DEVICE Operand repeated(const void* rows) { return {(shared_address(rows) & 0x3ffff) / 16, 8}; }
  DEVICE Operand operator+(u32 bytes) const { return {low + bytes / 16, high}; }
  DEVICE u64 bits() const {
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "r"(high));
    return descriptor;
  }
};

// d (64 x N) = a (64 x 32 bytes) * b (N x 32 bytes)^T, plus d if `add`. `a` is an Operand or four registers.
// d is fp32, or int32 for INT8. 16-bit Operands can be TRANSPOSED, that is, stored with a row for each of the 16
// terms of a sum.
template <int N>
struct Wgmma;

// Inline PTX has to name every register, so each N is spelt out once by these macros.
#define WGMMA_D4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define WGMMA_D16(i) WGMMA_D4(i), WGMMA_D4(i + 4), WGMMA_D4(i + 8), WGMMA_D4(i + 12)
#define WGMMA_D_32 WGMMA_D16(0)
#define WGMMA_D_64 WGMMA_D16(0), WGMMA_D16(16)
#define WGMMA_D_72 WGMMA_D_64, WGMMA_D4(32)
#define WGMMA_D_80 WGMMA_D_72, WGMMA_D4(36)
#define WGMMA_D_96 WGMMA_D_64, WGMMA_D16(32)
#define WGMMA_D_104 WGMMA_D_96, WGMMA_D4(48)
#define WGMMA_D_128 WGMMA_D_96, WGMMA_D16(48)
#define WGMMA_D_136 WGMMA_D_128, WGMMA_D4(64)
#define WGMMA_FIVE(a, b, c, d, e) ",%" #a ",%" #b ",%" #c ",%" #d ",%" #e
#define WGMMA_TEN(t) WGMMA_FIVE(t##0, t##1, t##2, t##3, t##4) WGMMA_FIVE(t##5, t##6, t##7, t##8, t##9)
#define WGMMA_SLOTS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_SLOTS_64 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" WGMMA_TEN(1) WGMMA_TEN(2) ",%30,%31"
#define WGMMA_SLOTS_72 WGMMA_SLOTS_64 ",%32,%33,%34,%35"
#define WGMMA_SLOTS_80 WGMMA_SLOTS_72 ",%36,%37,%38,%39"
#define WGMMA_SLOTS_96 WGMMA_SLOTS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WGMMA_SLOTS_104 WGMMA_SLOTS_96 ",%48,%49,%50,%51"
#define WGMMA_SLOTS_128 WGMMA_SLOTS_104 ",%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_SLOTS_136 WGMMA_SLOTS_128 ",%64,%65,%66,%67"

#define WGMMA_ASM(N, ADD, types, operands, ...)                                                       \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0;"                                      \
               "wgmma.mma_async.sync.aligned.m64n" #N types " {" WGMMA_SLOTS_##N "}, " operands ";}"  \
               : WGMMA_D_##N                                                                          \
               : "l"(b.bits()), "r"(int(add)), "n"(int(TRANSPOSED)), __VA_ARGS__)

#define WGMMA_ANY_TYPE(N, ADD, operands, transposes, ...)                                             \
  if constexpr (TYPE == Dtype::fp16) {                                                                \
    WGMMA_ASM(N, ADD, "k16.f32.f16.f16", operands ", add, 1, 1, " transposes, __VA_ARGS__);           \
  } else if constexpr (TYPE == Dtype::bf16) {                                                         \
    WGMMA_ASM(N, ADD, "k16.f32.bf16.bf16", operands ", add, 1, 1, " transposes, __VA_ARGS__);         \
  } else if constexpr (TYPE == Dtype::e4m3) {                                                         \
    WGMMA_ASM(N, ADD, "k32.f32.e4m3.e4m3", operands ", add, 1, 1", __VA_ARGS__);                      \
  } else if constexpr (TYPE == Dtype::e5m2) {                                                         \
    WGMMA_ASM(N, ADD, "k32.f32.e5m2.e5m2", operands ", add, 1, 1", __VA_ARGS__);                      \
  } else {                                                                                            \
    WGMMA_ASM(N, ADD, "k32.s32.s8.s8", operands ", add", __VA_ARGS__);                                \
  }

// The numbers are those of the operands that follow the N / 2 accumulators.
#define WGMMA_DEFINE(N, B, ADD, TRANS, A0, A1, A2, A3)                                                \
  template <>                                                                                         \
  struct Wgmma<N> {                                                                                   \
    template <Dtype TYPE, bool TRANSPOSED = false, bool A_TRANSPOSED = TRANSPOSED>                    \
    static DEVICE void run(u32* d, Operand a, Operand b, bool add) {                                  \
      WGMMA_ANY_TYPE(N, ADD, "%" #A0 ", %" #B, "%" #A1 ", %" #TRANS,                                  \
                     "l"(a.bits()), "n"(int(A_TRANSPOSED)))                                           \
    }                                                                                                 \
    template <Dtype TYPE, bool TRANSPOSED = false>                                                    \
    static DEVICE void run(u32* d, const u32* a, Operand b, bool add) {                               \
      WGMMA_ANY_TYPE(N, ADD, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B, "%" #TRANS,            \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                      \
    }                                                                                                 \
  }

WGMMA_DEFINE(32, 16, 17, 18, 19, 20, 21, 22);
WGMMA_DEFINE(64, 32, 33, 34, 35, 36, 37, 38);
WGMMA_DEFINE(72, 36, 37, 38, 39, 40, 41, 42);
WGMMA_DEFINE(80, 40, 41, 42, 43, 44, 45, 46);
WGMMA_DEFINE(96, 48, 49, 50, 51, 52, 53, 54);
WGMMA_DEFINE(104, 52, 53, 54, 55, 56, 57, 58);
WGMMA_DEFINE(128, 64, 65, 66, 67, 68, 69, 70);
WGMMA_DEFINE(136, 68, 69, 70, 71, 72, 73, 74);
