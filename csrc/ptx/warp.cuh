// Exchanges within a warp. In a tensor-core fragment the four threads of a quad share a row.
#pragma once
#include "ptx/math.cuh"

constexpr u32 WHOLE_WARP = ~0u;

// threadIdx.x, read afresh. The compiler would otherwise lift all that follows from it out of a resident block's
// outer loop, and spill to keep it.
DEVICE u32 thread() {
  u32 index;
  asm volatile("mov.u32 %0, %tid.x;" : "=r"(index));
  return index;
}

DEVICE int lane() { return thread() % 32; }
DEVICE int quad() { return lane() / 4; }
DEVICE int quad_lane() { return thread() % 4; }

DEVICE bool any_lane(bool condition) { return __any_sync(WHOLE_WARP, condition); }

// Tells the compiler that all lanes hold the same value, which lets it use uniform registers and branches. A shuffle
// does not always convince it.
DEVICE int uniform(int x) { return __reduce_max_sync(WHOLE_WARP, x); }

template <int LANES>
DEVICE float max_over(float x) {
  UNROLL for (int step = 1; step < LANES; step *= 2) x = max_nan(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  return x;
}

template <int LANES>
DEVICE float sum_over(float x) {
  UNROLL for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}

// Word i of lane t of the quad becomes word t of lane i. For the whole warp.
DEVICE void transpose_in_quad(u32* w, int t) {
  UNROLL for (int step = 1; step < 4; step *= 2) {
    const bool upper = t & step;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      const u32 traded = __shfl_xor_sync(WHOLE_WARP, upper ? w[i] : w[i + step], step);
      w[i] = upper ? traded : w[i];
      w[i + step] = upper ? w[i + step] : traded;
    }
  }
}

// Stores a row of which lane t of the quad holds word t of every 16 bytes. The quad transposes four words at a time,
// so that each lane writes a piece of 16 adjacent bytes, if that is among the first `pieces`. For the whole warp.
template <int WORDS>
DEVICE void store_quad_row(char* row, u32 (&words)[WORDS], int pieces = WORDS) {
  const int t = quad_lane();
  UNROLL for (int at = 0; at < WORDS; at += 4) {
    u32* w = words + at;
    transpose_in_quad(w, t);
    if (at + t < pieces) reinterpret_cast<uint4*>(row)[at + t] = {w[0], w[1], w[2], w[3]};
  }
}

// The reverse. Whatever follows the row's first `bytes`, a multiple of 8, is zero.
template <int WORDS>
DEVICE void load_quad_row(u32 (&words)[WORDS], const char* row, int bytes) {
  const int t = quad_lane();
  UNROLL for (int at = 0; at < WORDS; at += 4) {
    const int left = bytes - 16 * (at + t);
    const uint4 piece = left > 0 ? reinterpret_cast<const uint4*>(row)[at + t] : uint4{};
    u32* w = words + at;
    w[0] = piece.x, w[1] = piece.y, w[2] = left > 8 ? piece.z : 0, w[3] = left > 8 ? piece.w : 0;
  }
  UNROLL for (int at = 0; at < WORDS; at += 4) transpose_in_quad(words + at, t);
}
