// What the backward kernel is given, and what it keeps in shared memory.
#pragma once
#include "attention/dropout.cuh"
#include "attention/mask.cuh"
#include "attention/quantized.cuh"
#include "attention/schedule.cuh"
#include "attention/terms.cuh"
#include "gradient/rows.cuh"
#include "sm90/tile.cuh"

constexpr int GROUPS = 2, KEYS = GROUPS * GROUP_ROWS, QUERIES = Config::queries, RUNS = QUERIES / RUN_ROWS;
constexpr bool FP8 = Config::fp8, MASK = Config::mask_type != Dtype::none;
static_assert(KEYS == MASK_KEYS && KEYS == KEY_BLOCK && (!MASK || MASK_ROWS % QUERIES == 0));
// For dQ the warpgroups divide the channels, or the queries if there is only one part.
constexpr int OWN_QUERIES = QUERIES * PARTS / GROUPS;

struct BackwardParams {
  TensorMap q, k, grad_out, v;  // with FP8, the last is of V's codes
  TensorMap query_codes, key_codes, gradient_codes;
  Rows grad_k, grad_v;  // with a head for each of q's
  QuantizedKeys keys;
  Runs runs;
  Schedule schedule;
  Problem problem;
  Terms terms;
  Dropout dropout;
  Mask mask;
};

// One key tile, against all the queries of one head that see it.
struct Job {
  Sequence reversed;  // with keys for queries, and queries for keys
  int sequence, batch, head, kv_head, key_tile, slice;
  bool exists, has_queries;
  float key_scale, slope;
  Mask::Plane mask;
};

// Where a query tile's dQ goes.
struct Destination {
  i64 run;   // counted through all slices
  int runs;  // 0 when there is no more work
  int key_tile, awaited;  // in a deterministic call the sums' turn has to reach `awaited` first
};

// What comes with a query tile.
struct Visit {
  Destination destination;
  int tile;
  u32 patch;  // of the mask
  bool is_last;
};

// The products that sum over channels take them all, in FP8 from codes. The others take one slice, in 16 bits.
template <int ROWS, bool CODES = FP8>
struct Operands {
  static constexpr int LOADED_BYTES = ROWS * WIDTH * 2;
  OperandTile<ROWS, WIDTH, 2> tile;

  DEVICE auto& whole() { return tile; }
  DEVICE Operand slice(int step, int slice, int channel = 0) const { return tile.rows(step, slice * SLICE + channel); }
  DEVICE void clear(u32 row, u32 piece) { *reinterpret_cast<uint4*>(tile.piece(row, piece)) = {}; }
};

template <int ROWS>
struct Operands<ROWS, true> {
  static constexpr int LOADED_BYTES = ROWS * (SLICE * 2 + WIDTH);
  OperandTile<ROWS, SLICE, 2> tile;
  OperandTile<ROWS, WIDTH, 1> codes;

  DEVICE auto& whole() { return codes; }
  DEVICE Operand slice(int step, int, int channel = 0) const { return tile.rows(step, channel); }
  DEVICE void clear(u32 row, u32 piece) {
    if (piece < SLICE / 8) *reinterpret_cast<uint4*>(tile.piece(row, piece)) = {};
    if (piece < WIDTH / 16) *reinterpret_cast<uint4*>(codes.piece(row, piece)) = {};
  }
};

struct Storage {
  Operands<KEYS> keys;
  OperandTile<KEYS, WIDTH, FP8 ? 1 : 2> values;
  Operands<QUERIES> queries[Config::stages], gradients[Config::stages];
  OperandTile<KEYS, OWN_QUERIES, 2> score_gradients[QUERIES / OWN_QUERIES];
  RunSums sums[RUNS];
  Facts facts[Config::stages][RUNS];
  Visit visits[Config::stages];
  Job jobs[2];
  Destination destination;
  Ring<2> job_ring;
  Ring<1> key_ring, score_ring;
  Ring<Config::stages> query_ring;
  Ring<2> sum_ring;  // has one buffer, and a pair of barriers for each of the two warps that empty it in turn

  // For the whole block, before anything else.
  DEVICE void init() {
    constexpr int WARPS = 4 * GROUPS;
    if (threadIdx.x == 0) {
      job_ring.init(1, WARPS), key_ring.init(1, WARPS), query_ring.init(1, WARPS);
      score_ring.init(WARPS, WARPS), sum_ring.init(WARPS, 1);
    }
    fence_async_proxy();
    __syncthreads();
  }
};
