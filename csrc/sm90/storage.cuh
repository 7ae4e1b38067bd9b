// What the forward kernel is given, and what it keeps in shared memory.
#pragma once
#include "attention/work.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

struct OperandMaps {
  TensorMap q, k, v;  // of the quantized forms' data, where those are in use
  TensorMap out_map;  // if Config::stages_output
};
struct ForwardParams : OperandMaps, CallParams {};

// What comes with a key tile.
struct alignas(16) KeyNote {
  float scale;
  int next;     // the tile to visit after this one; below the work's first if there is none
  u32 patches, next_patches;  // as in a Visit
};

// An e5m2 matrix whose rows all hold 1024 twelve times, and zeros. The product of two has the bits of ROUNDED_ZERO.
struct alignas(128) Preset {
  u32 words[32];

  DEVICE void init() {
    if (threadIdx.x < 32) words[threadIdx.x] = threadIdx.x % 2 * 0x646464;
  }
  DEVICE Operand operand() const { return Operand::repeating(words); }
};

template <class C>
struct Storage : Features<C> {
  using Features<C>::FP8_VALUES, Features<C>::CACHE, Features<C>::INTEGER_SCORES;
  // A warpgroup may still be storing one tile's output while those of the whole query ring are announced, and the
  // next one is being worked out.
  static constexpr int WORKS = 4;
  static_assert(WORKS >= C::query_stages + 2);

  using Queries = OperandTile<GROUP_ROWS, C::head_dim, bytes_of(C::query_type)>;
  using Output = OperandTile<GROUP_ROWS, C::value_dim, bytes_of(C::dtype)>;
  static_assert(!C::stages_output || (sizeof(Output) <= sizeof(Queries) && C::query_stages > 1));
  using Keys = OperandTile<C::keys, C::head_dim, bytes_of(C::score_type)>;
  // FP8 values are transposed. Their eight spare rows hold ones, so that the product also sums the weights.
  using Values = OperandTile<FP8_VALUES ? C::value_dim : C::keys, FP8_VALUES ? C::keys : C::value_dim,
                             bytes_of(C::value_type), FP8_VALUES ? 8 : 0>;

  // See Accumulator. Wide heads have no other room for them than that of the queries, once those are in registers.
  static constexpr int TOTALS = FP8_VALUES ? (C::value_dim / 8 + 1) * GROUP_THREADS : 1;
  static_assert(!C::totals_replace_queries || (C::queries_in_registers && C::query_stages == 1));
  union QueryRoom {
    Queries tile;
    float4 totals[C::totals_replace_queries ? TOTALS : 1];
  };

  QueryRoom query_rooms[C::query_stages][C::groups];
  Keys key_tiles[C::stages];
  Values value_tiles[C::stages];
  float4 own_totals[C::groups][C::totals_replace_queries ? 1 : TOTALS];
  alignas(16) char mask_rows[4 * C::groups][Features<C>::MASK_BAND_BYTES];
  Preset preset;
  float mean_scores[C::groups * GROUP_ROWS];  // scale * q . mean(k)
  KeyNote key_notes[C::stages];
  Work works[WORKS];
  Ring<C::query_stages> query_ring;
  Ring<C::stages> key_ring, value_ring;

  // The n-th item of its ring.
  DEVICE Work& work(u32 n) { return works[n % WORKS]; }
  DEVICE Queries& queries(u32 n, int group) { return query_rooms[n % C::query_stages][group].tile; }
  DEVICE Keys& keys(u32 n) { return key_tiles[n % C::stages]; }
  DEVICE KeyNote& key_note(u32 n) { return key_notes[n % C::stages]; }
  DEVICE Values& values(u32 n) { return value_tiles[n % C::stages]; }

  DEVICE float4* totals(int group) {
    return C::totals_replace_queries ? query_rooms[0][group].totals : own_totals[group];
  }

  // For the whole block, before anything else.
  DEVICE void init() {
    constexpr int READERS = 4 * C::groups, WRITERS = CACHE ? 2 : 1;
    if (threadIdx.x == 0) {
      query_ring.init(1, READERS), key_ring.init(WRITERS, READERS), value_ring.init(WRITERS, READERS);
    }
    if constexpr (INTEGER_SCORES) preset.init();
    if constexpr (FP8_VALUES) {
      constexpr u32 FOUR_ONES = 0x38383838;
      if (threadIdx.x < 8 * C::keys / 4) {
        for (Values& tile : value_tiles) reinterpret_cast<u32*>(tile.panels[0][C::value_dim])[threadIdx.x] = FOUR_ONES;
      }
    }
    fence_async_proxy();
    __syncthreads();
  }
};
