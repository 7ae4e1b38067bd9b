// The user's mask, and the summary of it that attention/summarize.cu writes.
#pragma once
#include "attention/fragment.cuh"
#include "ptx/mma.cuh"

constexpr int MASK_ROWS = 64, MASK_KEYS = 128;  // the summary describes patches of this size
constexpr int PATCHES_A_WORD = 8;
constexpr float HIDES = -9984;  // as in backends/masks.py
constexpr float ABYSS = -1e38f;  // no score makes up for so low an entry, if its row has one that is no hole

// What a patch has among its entries. False counts as -inf, and True as 0.
enum Patch : u32 {
  SEEN = 1,      // one above -inf
  HOLES = 2,     // one at or below HIDES
  BIASED = 4,    // one that is neither that nor 0
  SHALLOW = 8,   // one above ABYSS
  ANCHORS = 16,  // in every row, one that is no hole
};

DEVICE u64 in_every_byte(u32 flag) { return flag * 0x0101010101010101ull; }
DEVICE u64 first_bytes(int count) { return count <= 0 ? 0 : count >= 8 ? ~0ull : (1ull << 8 * count) - 1; }

struct Mask {
  const char* data;
  u8* patches;  // (batches, heads, runs of MASK_ROWS, tiles padded to whole words)
  // (batches, heads, tiles, rows, 4): for each lane of a quad, the set of its keys that are no holes. Written only for
  // patches that are SEEN and have HOLES. If it is null, holes count as a bias.
  u32* shown;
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
  DEVICE int pitch() const { return ceil_div(keys, MASK_KEYS * PATCHES_A_WORD) * PATCHES_A_WORD; }
  DEVICE u32 column(u32 key) const { return min(key, keys - 1) / MASK_KEYS; }

  DEVICE Plane plane(int batch, int head) const {
    const i64 index = i64(min(batch, batches - 1)) * heads + min(head, heads - 1);
    return {data + batch * batch_stride + head * head_stride, patches + index * runs() * pitch(),
            shown + index * tiles() * rows * 4};
  }

  // For `add` on scores whose rows are keys.
  DEVICE Mask transposed() const {
    return {data, nullptr, nullptr, batch_stride, head_stride, key_stride, row_stride, batches, heads, keys, rows};
  }

  DEVICE u32 patch(const Plane& plane, u32 query, u32 key) const {
    return __ldg(plane.patches + u64(min(query, rows - 1) / MASK_ROWS) * pitch() + column(key));
  }

  DEVICE u64 patch_word(const Plane& plane, u32 query, u32 first_column) const {
    const u64 run = min(query, rows - 1) / MASK_ROWS;
    return __ldg(reinterpret_cast<const u64*>(plane.patches + run * pitch() + first_column));
  }

  // Whether one of the patches in columns `begin` to `end` - 1 anchors the run of this query.
  DEVICE bool is_anchored(const Plane& plane, u32 query, int begin, int end) const {
    end = min(end, tiles());
    _Pragma("unroll 1") for (int first = begin & -PATCHES_A_WORD; first < end; first += PATCHES_A_WORD) {
      const u64 within = first_bytes(end - first) & ~first_bytes(begin - first);
      if (patch_word(plane, query, first) & within & in_every_byte(ANCHORS)) return true;
    }
    return false;
  }

  template <int KEYS>
  DEVICE u32 shown_keys(const Plane& plane, u32 query, u32 first_key) const {
    const u64 row = u64(column(first_key)) * rows + min(query, rows - 1);
    return __ldg(plane.shown + 4 * row + quad_lane()) >> first_key % MASK_KEYS / 4 & ~0u >> (MASK_KEYS - KEYS) / 4;
  }

  // Adds an additive mask to a thread's scores, straight from global memory. `query` is its first row.
  template <Dtype TYPE, int SCORES>
  DEVICE void add(const Plane& plane, u32 (&tile)[SCORES], int query, int first_key) const {
    const int key = first_key + 2 * quad_lane(), limit = keys == 1 ? 2 * SCORES : keys - key;
    UNROLL for (int r = 0; r < 2; ++r) {
      const char* entry = row(plane, query + 8 * r) + key * key_stride;
      UNROLL for (int i = 0; i < SCORES; ++i) {
        if (row_of(i) != r) continue;
        add_to(tile[i], key_of(i) < limit ? load_global(reinterpret_cast<const Element<TYPE>*>(entry)).value() : 0);
        entry += (i % 2 ? 7 : 1) * key_stride;
        // Or the compiler works out all offsets, and starts all loads, at once, and spills them.
        asm volatile("" : "+l"(entry));
        if (key_of(i) % 32 == 25) __syncwarp();
      }
    }
  }

  DEVICE const char* row(const Plane& plane, int query) const { return plane.data + min(query, rows - 1) * row_stride; }
};

// A warp's ROWS rows of an additive mask over one key tile, fetched ahead of their use in copies of COPY_BYTES. The
// 16-byte pieces of a row are swizzled, so that eight rows lie in different banks.
template <Dtype TYPE, int ROWS, int KEYS, int COPY_BYTES>
struct alignas(16) MaskRows {
  using Entry = Element<TYPE>;
  static constexpr u32 ROW_BYTES = KEYS * sizeof(Entry), COPIES = ROW_BYTES / COPY_BYTES;  // of a row
  static constexpr u32 LANES = COPIES < 32 ? COPIES : 32, ROWS_AT_ONCE = 32 / LANES;

  char bytes[ROWS][ROW_BYTES];

  DEVICE void start_loading(const Mask& mask, const Mask::Plane& plane, int first_query, int first_key) {
    const u32 first_row = lane() / LANES % ROWS;
    const int rows_left = ROWS == 1 ? 1 : mask.rows - first_query - first_row;
    __syncwarp();
    _Pragma("unroll 1") for (u32 copy = lane() % LANES, round = 0; round < COPIES / LANES; ++round, copy += LANES) {
      const int key = first_key + copy * (COPY_BYTES / sizeof(Entry));
      const int valid = clamp(mask.keys - key, 0, COPY_BYTES / sizeof(Entry)) * sizeof(Entry);
      const char* source = mask.row(plane, first_query + first_row) + key * mask.key_stride;
      UNROLL for (int row = 0; row < ROWS; row += ROWS_AT_ONCE, source += ROWS_AT_ONCE * mask.row_stride) {
        if (ROWS < ROWS_AT_ONCE && lane() >= ROWS * LANES) break;  // one short row needs only some lanes
        copy_async<COPY_BYTES>(at(first_row + row, copy * COPY_BYTES), source, row < rows_left ? valid : 0);
      }
    }
  }

  template <int SCORES>
  DEVICE void add(u32 (&tile)[SCORES]) {
    struct alignas(2 * sizeof(Entry)) Pair { Entry first, second; };
    await_copies(), __syncwarp();
    const u32 row = quad() % ROWS, key = 2 * quad_lane();
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      const char* entries = at(row, (key + key_of(i)) * sizeof(Entry)) + 8 * row_of(i) % ROWS * ROW_BYTES;
      const Pair pair = *reinterpret_cast<const Pair*>(entries);
      add_to(tile[i], pair.first.value()), add_to(tile[i + 1], pair.second.value());
    }
  }

 private:
  DEVICE char* at(u32 row, u32 byte) {
    return &bytes[row][byte ^ row * 8 * sizeof(Entry) % (ROW_BYTES < 128 ? ROW_BYTES : 128)];
  }
};
