// The user's mask, and the summary of it that attention/summarize.cu writes.
#pragma once
#include "attention/fragment.cuh"

constexpr int MASK_ROWS = 64, MASK_KEYS = 128;  // the summary describes patches of this size
constexpr float HIDES = -10000;                 // as in backends/masks.py

// What a patch has among its entries. False counts as -inf, and True as 0.
enum Patch : u32 {
  SEEN = 1,    // one above -inf
  HOLES = 2,   // one at or below HIDES
  BIASED = 4,  // one that is neither that nor 0
};

struct Mask {
  const char* data;
  u8* patches;  // (batches, heads, runs of MASK_ROWS, tiles)
  u32* shown;   // (batches, heads, tiles, rows, 4): for each lane of a quad, the set of its keys that are no holes
  i64 batch_stride, head_stride, row_stride, key_stride;  // in bytes, and 0 where the mask broadcasts
  int batches, heads, rows, keys;                         // 1 where it broadcasts

  // One (rows, keys) matrix of the mask.
  struct Plane {
    const char* data;
    const u8* patches;
    const u32* shown;
  };

  DEVICE int runs() const { return ceil_div(rows, MASK_ROWS); }
  DEVICE int tiles() const { return ceil_div(keys, MASK_KEYS); }

  DEVICE Plane plane(int batch, int head) const {
    const i64 index = i64(min(batch, batches - 1)) * heads + min(head, heads - 1);
    return {data + batch * batch_stride + head * head_stride, patches + index * runs() * tiles(),
            shown + index * tiles() * rows * 4};
  }

  DEVICE u32 patch(const Plane& plane, u32 query, u32 key) const {
    const u32 run = min(query, rows - 1) / MASK_ROWS, tile = min(key, keys - 1) / MASK_KEYS;
    return __ldg(plane.patches + u64(run) * tiles() + tile);
  }

  DEVICE u32 shown_keys(const Plane& plane, u32 query, u32 first_key) const {
    const u32 tile = min(first_key, keys - 1) / MASK_KEYS;
    return __ldg(plane.shown + (u64(tile) * rows + min(query, rows - 1)) * 4 + quad_lane()) >> first_key % MASK_KEYS / 4;
  }

  // Adds an additive mask to a thread's scores. With PAIRS, two keys from an even one on can be loaded at once.
  template <Dtype TYPE, bool PAIRS, int SCORES>
  DEVICE void add(const Plane& plane, u32 (&tile)[SCORES], int query, int first_key) const {
    using Entry = Element<TYPE>;
    struct alignas(2 * sizeof(Entry)) Pair { Entry first, second; };
    const int key = first_key + 2 * quad_lane(), limit = keys == 1 ? 2 * SCORES : keys - key;
    const i64 step = PAIRS ? sizeof(Entry) : key_stride;
    UNROLL for (int r = 0; r < 2; ++r) {
      const char* row = plane.data + min(query + 8 * r, rows - 1) * row_stride + key * step;
      auto at = [&](int i) { return reinterpret_cast<const Entry*>(row + key_of(i) * step); };
      UNROLL for (int i = 2 * r; i < SCORES; i += 4) {
        Pair pair = {};
        if constexpr (PAIRS) {
          if (key_of(i) < limit) pair = load_global(reinterpret_cast<const Pair*>(at(i)));
        } else {
          if (key_of(i) < limit) pair.first = load_global(at(i));
          if (key_of(i + 1) < limit) pair.second = load_global(at(i + 1));
        }
        tile[i] = __float_as_uint(__uint_as_float(tile[i]) + pair.first.value());
        tile[i + 1] = __float_as_uint(__uint_as_float(tile[i + 1]) + pair.second.value());
      }
    }
  }
};
