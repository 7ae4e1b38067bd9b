// Dropout's mask, as backends/torch/dropout.py defines it.
#pragma once
#include "attention/fragment.cuh"

DEVICE uint4 philox(uint2 key, uint4 x) {
  UNROLL for (int round = 0; round < 7; ++round, key.x += 0x9e3779b9, key.y += 0xbb67ae85) {
    const u64 first = u64(x.x) * 0xd2511f53, second = u64(x.z) * 0xcd9e8d57;
    x = {u32(second >> 32) ^ x.y ^ key.x, u32(second), u32(first >> 32) ^ x.w ^ key.y, u32(first)};
  }
  return x;
}

struct Dropout {
  const uint2* seed;
  u32 threshold;  // in the upper 16 bits
  float gain;     // 1 / (1 - dropout_p)

  // Zeroes a thread's dropped weights. `query` is its first row.
  template <int SCORES>
  DEVICE void apply(u32 (&tile)[SCORES], u32 sequence, u32 head, u32 query, u32 first_key) const {
    const uint2 key = __ldg(seed);
    const u32 column = first_key / 4 + quad_lane(), row = query / 16 * 8 + query % 8;
    UNROLL for (int block = 0; block < SCORES / 8; ++block) {
      const uint4 random = philox(key, {column + 4 * block, row, head, sequence});
      const u32 words[4] = {random.x, random.z, random.y, random.w};  // in the order of the scores
      UNROLL for (int i = 0; i < 8; ++i) {
        if ((i % 2 ? words[i / 2] : words[i / 2] << 16) < threshold) tile[8 * block + i] = 0;
      }
    }
  }

  // Negates the dropped weights of a tile whose rows are keys. `key` is the thread's first. Two neighbouring quads need
  // the same two evaluations, so each makes one.
  template <int SCORES>
  DEVICE void mark_transposed(u32 (&tile)[SCORES], u32 sequence, u32 head, u32 key, u32 first_query) const {
    const uint2 secret = __ldg(seed);
    const u32 odd = key % 2, column = key / 16 * 4 + key % 8 / 2, row = first_query / 2 + 2 * quad_lane() + odd;
    UNROLL for (int block = 0; block < SCORES / 8; ++block) {
      const uint4 x = philox(secret, {column, row + 8 * block, head, sequence});
      // For the thread's two keys: the halves that suit their parity, of its own evaluation and of its neighbour's.
      const u32 own = odd ? 0x7632 : 0x5410, pairs[2][2] = {{x.x, x.y}, {x.z, x.w}};
      UNROLL for (int late = 0; late < 2; ++late) {
        const u32 kept = __byte_perm(pairs[late][0], pairs[late][1], own);
        const u32 got = __shfl_xor_sync(WHOLE_WARP, __byte_perm(pairs[late][0], pairs[late][1], own ^ 0x2222), 4);
        const u32 by_query[2] = {odd ? got : kept, odd ? kept : got};
        UNROLL for (int i = 0; i < 4; ++i) {
          const u32 bits = row_of(i) ? by_query[i % 2] : by_query[i % 2] << 16;
          if (bits < threshold) tile[8 * block + 4 * late + i] |= 0x80000000;
        }
      }
    }
  }
};
