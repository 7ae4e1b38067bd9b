// What the forward kernel is given, and what it keeps in shared memory.
#pragma once
#include "attention/problem.cuh"
#include "attention/quantized.cuh"
#include "attention/schedule.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/pipeline.cuh"

struct ForwardParams {
  TensorMap q, k, v;  // k and v are the quantized forms' data, where those are in use
  QuantizedKeys keys;
  QuantizedValues values;
  Rows out;
  float* lse;  // may be null
  Schedule schedule;
  Problem problem;
};

// ROWS rows of ROW_BYTES, as the copy engine writes and wgmma reads them: in swizzled panels up to 128 bytes wide.
// SPARE_ROWS follow each panel, and are not loaded.
template <int ROWS, int ROW_BYTES, int ITEM_BYTES, int SPARE_ROWS = 0>
struct alignas(1024) Tile {
  static constexpr int SPAN = ROW_BYTES < 128 ? ROW_BYTES : 128, PANELS = ROW_BYTES / SPAN;
  static constexpr int PANEL_BYTES = (ROWS + SPARE_ROWS) * SPAN, LOADED_BYTES = ROWS * ROW_BYTES;

  char panels[PANELS][ROWS + SPARE_ROWS][SPAN];

  DEVICE void load(const TensorMap& map, Barrier& barrier, int batch, int head, int row) {
    UNROLL for (int i = 0; i < PANELS; ++i) load_tile(panels[i], map, barrier, batch, head, row, i * SPAN / ITEM_BYTES);
  }

  // Bytes 32 * step onward of every row.
  DEVICE Operand columns(int step) const {
    return Operand::at<SPAN>(panels) + (32 * step / SPAN * PANEL_BYTES + 32 * step % SPAN);
  }
  // Rows 16 * step onward, as a transposed operand.
  DEVICE Operand rows(int step) const { return Operand::at<SPAN, PANEL_BYTES>(panels) + 16 * step * SPAN; }

  // Bytes 16 * piece onward of a row.
  DEVICE char* piece(u32 row, u32 piece) {
    static_assert(SPAN == 128);
    return &panels[piece / 8][row][16 * (piece % 8 ^ row % 8)];
  }
};

// The query tile in hand, as the loading thread has worked it out.
struct Work {
  int batch, head, kv_head, kv_batch_head, first_query;
  u32 groups;     // as in QueryTile
  int key_tiles;  // negative when there is no more work
};

template <class C>
struct Storage {
  static constexpr bool INT8_SCORES = C::score_type == Dtype::int8, FP8_VALUES = C::value_type == Dtype::e4m3;
  static constexpr int COMPUTING_THREADS = C::groups * GROUP_THREADS;
  // A warpgroup may still be storing one tile's output while the tiles of the whole query ring are announced.
  static constexpr int WORKS = 2 * C::query_stages;

  using Queries = Tile<GROUP_ROWS, 2 * C::head_dim, 2>;
  using Keys = Tile<KEY_BLOCK, bytes_of(C::score_type) * C::head_dim, bytes_of(C::score_type)>;
  // FP8 values are transposed. Their eight spare rows hold ones, so that the product also sums the weights.
  static constexpr int VALUE_ROWS = FP8_VALUES ? C::head_dim : KEY_BLOCK;
  static constexpr int VALUE_ROW_BYTES = FP8_VALUES ? KEY_BLOCK : 2 * C::head_dim;
  using Values = Tile<VALUE_ROWS, VALUE_ROW_BYTES, bytes_of(C::value_type), FP8_VALUES ? 8 : 0>;

  Queries query_tiles[C::query_stages][C::groups];
  Keys key_tiles[C::stages];
  Values value_tiles[C::stages];
  float4 totals[FP8_VALUES ? (C::head_dim / 8 + 1) * COMPUTING_THREADS : 1];  // see Accumulator
  float mean_scores[C::groups * GROUP_ROWS];                                  // scale * q . mean(k), for lse
  float key_scales[C::stages];
  Work works[WORKS];
  Ring<C::query_stages> query_ring;
  Ring<C::stages> key_ring, value_ring;

  // The n-th item of its ring.
  DEVICE Work& work(u32 n) { return works[n % WORKS]; }
  DEVICE Queries& queries(u32 n, int group) { return query_tiles[n % C::query_stages][group]; }
  DEVICE Keys& keys(u32 n) { return key_tiles[n % C::stages]; }
  DEVICE float& key_scale(u32 n) { return key_scales[n % C::stages]; }
  DEVICE Values& values(u32 n) { return value_tiles[n % C::stages]; }

  // For the whole block, before anything else.
  DEVICE void init() {
    if (threadIdx.x == 0) query_ring.init(4 * C::groups), key_ring.init(4 * C::groups), value_ring.init(4 * C::groups);
    if constexpr (FP8_VALUES) {
      constexpr u32 FOUR_ONES = 0x38383838;
      if (threadIdx.x < 8 * KEY_BLOCK / 4) {
        for (Values& tile : value_tiles) reinterpret_cast<u32*>(tile.panels[0][VALUE_ROWS])[threadIdx.x] = FOUR_ONES;
      }
    }
    fence_async_proxy();
    __syncthreads();
  }
};
