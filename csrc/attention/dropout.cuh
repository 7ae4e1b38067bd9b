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
};
