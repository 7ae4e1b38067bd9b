// Brings tiles of keys and values into shared memory. Every thread copies its share, and finishes what it has copied.
#pragma once
#include "cache/gather.cuh"
#include "sm80/storage.cuh"

// A thread's 16-byte pieces of a Tile: one in each panel of every STEP-th row.
template <class Tile, int THREADS>
struct Pieces {
  static constexpr int LANES = Tile::SPAN / 16, STEP = THREADS / LANES, ROWS = sizeof(Tile::panels[0]) / Tile::SPAN;
  static_assert(STEP % 8 == 0);  // after which the swizzle repeats

  Tile& tile;
  const u32 index = thread(), row = index / LANES, column = index % LANES;

  DEVICE uint4& at(int later_rows, int panel) const {
    return *reinterpret_cast<uint4*>(tile.piece(row, column) + (panel * ROWS + later_rows) * Tile::SPAN);
  }

  // What follows the first `rows` rows, or a row's `bytes`, arrives as zeros. Only RAGGED rows end inside a piece.
  template <bool RAGGED = false>
  DEVICE void start_copying(const char* first, i64 stride, int rows, int bytes) const {
    const char* source = first + row * stride + 16 * column;
    const int rows_left = rows - row, bytes_left = bytes - 16 * column;
    UNROLL for (int later = 0; later < ROWS; later += STEP, source += STEP * stride) {
      if (later + STEP > ROWS && row + later >= ROWS) break;
      UNROLL for (int panel = 0; panel < Tile::PANELS; ++panel) {
        const int offset = panel * Tile::SPAN;
        const bool valid = (later < rows_left) & (offset < bytes_left);
        if constexpr (RAGGED) copy_async<16>(&at(later, panel), source + offset, valid * min(bytes_left - offset, 16));
        else copy_or_clear<16, false>(&at(later, panel), source + offset, valid);
      }
    }
  }

  // The same where nothing is missing.
  DEVICE void start_copying(const char* first, int stride) const {
    const char* source = first + row * stride + 16 * column;
    UNROLL for (int later = 0; later < ROWS; later += STEP) {
      if (later + STEP > ROWS && row + later >= ROWS) break;
      UNROLL for (int panel = 0; panel < Tile::PANELS; ++panel) {
        const int offset = panel * Tile::SPAN;
        const bool in_row = offset + Tile::SPAN <= stride || offset + 16 * column < stride;
        if (in_row) copy_or_clear<16, false>(&at(later, panel), source + later * stride + offset, true);
      }
    }
  }
};

// A row of bf16 values becomes fp16, scaled by a power of two so that the largest finite one lies in [2^14, 2^15).
// It is then worth 2^-14 times its key's scale.
constexpr float SCALED_VALUE_UNIT = 0x1p-14f;

template <class Tile, int THREADS>
DEVICE void scale_to_fp16(const Pieces<Tile, THREADS>& own, float* scales) {
  using Own = Pieces<Tile, THREADS>;
  static_assert(Own::ROWS % Own::STEP == 0);
  UNROLL for (int later = 0; later < Own::ROWS; later += Own::STEP) {
    uint4 pieces[Tile::PANELS];
    u32 largest = 0x08000800;  // so that the inverse of the scale is finite
    UNROLL for (int i = 0; i < 4 * Tile::PANELS; ++i) {
      if (i % 4 == 0) pieces[i / 4] = own.at(later, i / 4);
      // Each exponent, plus one. That of an infinity or a NaN wraps around to -0.
      largest = max_pairs<Dtype::bf16>(largest, ((&pieces[i / 4].x)[i % 4] & 0x7f807f80) + 0x00800080);
    }
    largest = max(largest << 16, largest & 0xffff0000);
    UNROLL for (int step = 1; step < Own::LANES; step *= 2) {
      largest = max(largest, __shfl_xor_sync(WHOLE_WARP, largest, step));
    }
    const u32 scale = largest - (1 << 23);
    const float gain = __uint_as_float((254u + 14 << 23) - scale);
    auto scaled = [&](u32 pair) {
      const float2 x = unpack<Dtype::bf16>(pair);
      return narrow<Dtype::fp16>(x.x * gain, x.y * gain);
    };
    UNROLL for (int panel = 0; panel < Tile::PANELS; ++panel) {
      const uint4 x = pieces[panel];
      own.at(later, panel) = {scaled(x.x), scaled(x.y), scaled(x.z), scaled(x.w)};
    }
    if (own.column == 0) scales[own.row + later] = __uint_as_float(scale);
  }
}

template <class C>
struct Loader {
  using Shared = Storage<C>;
  static constexpr bool FP8_CACHE = C::cache_type == Dtype::e4m3;

  const ForwardParams& p;
  Shared& shared;

  // For one thread, once the Work is known.
  DEVICE void find_sources() const {
    const Source<C> source(p, shared.work);
    shared.first_key = p.k.row(source.batch, source.head, source.key_row(0));
    shared.first_value = p.v.row(source.batch, source.head, source.value_corner(0).x);
    shared.key_scales = source.scales;
  }

  DEVICE float key_scale(int tile) const {
    return C::quantized_keys ? __ldg(shared.key_scales + u32(tile) * C::keys / KEY_BLOCK) : 1;
  }

  DEVICE void start_keys(int tile, int stage) const {
    auto& keys = shared.keys[stage];
    if constexpr (Shared::CACHE) {
      gather_rows(keys, tile, p.cache.k, p.problem.head_dim);
    } else if constexpr (C::quantized_keys) {
      own(keys).start_copying(shared.first_key + i64(tile) * (C::keys * C::head_dim), C::head_dim);
    } else {
      copy_rows<C::score_type>(keys, tile, shared.first_key, p.k.token_stride, p.problem.head_dim);
    }
  }

  DEVICE void start_values(int tile, int stage) const {
    auto& values = shared.values[stage];
    if constexpr (Shared::CACHE) {
      gather_rows(values, tile, p.cache.v, p.problem.value_dim);
    } else if constexpr (Shared::FP8_VALUES) {
      const u32 key = tile * C::keys;
      const char* block = shared.first_value + i64(key / KEY_BLOCK) * (stored_width(C::value_dim) * KEY_BLOCK);
      own(values).start_copying(block + key % KEY_BLOCK, KEY_BLOCK);
    } else {
      copy_rows<C::value_type>(values, tile, shared.first_value, p.v.token_stride, p.problem.value_dim);
    }
  }

  // These come after await_copies, and before the barrier that shows the tile to the others.
  DEVICE void finish_keys(int stage) const { widen(shared.keys[stage]); }
  DEVICE void finish_values(int stage) const {
    widen(shared.values[stage]);
    if constexpr (Shared::SCALED_VALUES) scale_to_fp16(own(shared.values[stage]), shared.value_scales[stage]);
  }

 private:
  template <class Tile>
  static DEVICE Pieces<Tile, Shared::THREADS> own(Tile& tile) { return {tile}; }

  template <class Tile>
  static DEVICE auto own_runs(Tile& tile, int row) { return gather<32, Shared::WARPS>(tile, row, thread() / 32); }

  template <Dtype TYPE, class Tile>
  DEVICE void copy_rows(Tile& to, int tile, const char* first, i64 stride, int dim) const {
    const u32 key = tile * C::keys;
    const int rows = shared.work.sequence.keys.length - key;
    own(to).template start_copying<bytes_of(TYPE) == 1>(first + key * stride, stride, rows, dim * bytes_of(TYPE));
  }

  template <class Tile>
  DEVICE void gather_rows(Tile& to, int tile, const Rows& cache, int dim) const {
    const Work& work = shared.work;
    UNROLL for (int row = 0; row < C::keys; row += 32) {
      const u32 key = tile * C::keys + row + lane();
      const Slot slot = p.cache.slot(work.cache_row, work.sequence.keys.start + key, key < work.sequence.keys.length);
      const char* address = p.cache.address(cache, work.kv_head, slot);
      own_runs(to, row).template start<FP8_CACHE ? 8 : 16>(address, dim * bytes_of(C::cache_type));
    }
  }

  template <class Tile>
  static DEVICE void widen(Tile& tile) {
    UNROLL for (int row = 0; FP8_CACHE && row < C::keys; row += 32) own_runs(tile, row).template widen<C::dtype>();
  }
};
