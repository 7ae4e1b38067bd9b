// What the backward kernel is given, and what it keeps in shared memory.
#pragma once
#include "attention/dropout.cuh"
#include "attention/mask.cuh"
#include "attention/quantized.cuh"
#include "attention/terms.cuh"
#include "gradient/rows.cuh"
#include "sm90/tile.cuh"

constexpr int GROUPS = 2, KEYS = GROUPS * GROUP_ROWS, QUERIES = Config::queries, RUNS = QUERIES / RUN_ROWS;
constexpr bool FP8 = Config::fp8, MASK = Config::mask_type != Dtype::none;
static_assert(KEYS == MASK_KEYS && KEYS == KEY_BLOCK && (!MASK || MASK_ROWS % QUERIES == 0));
// For dQ the warpgroups divide the channels, or the queries if there is only one part.
constexpr int OWN_QUERIES = QUERIES * PARTS / GROUPS;
// In narrow heads the tensor cores have time to spare, and shared memory has none. So there each query's offset and
// delta are one more term of the products, and the threads do not read them.
constexpr bool ADDENDS = WIDTH == 64 && !(FP8 || MASK || Config::softcap || Config::alibi || Config::dropout);

// Of the jobs. A dense call's bundles, of all its sequences, are taken in sections, and those key tile by key tile. The
// first key tiles write the sums that the others add to, so they get a head start: they come before the `late` last
// key tiles of the previous section.
struct Order {
  u32* taken;  // zero at launch
  u32 jobs, key_tiles, late, section_bundles;
  int first_bundle;  // not positive: the first section is the short one

  // The bundle, which may not exist, and the key tile.
  DEVICE int2 place(u32 number) const {
    const u32 round = number / section_bundles, section = round / key_tiles, at = round % key_tiles;
    const bool is_late = at - 1 < late;
    const int bundle = first_bundle + (section - is_late) * section_bundles + number % section_bundles;
    return {bundle, int(is_late ? key_tiles - 1 - late + at : at == 0 ? 0 : at - late)};
  }
};

struct BackwardParams {
  TensorMap q, k, grad_out, v;  // with FP8, the last is of V's codes
  TensorMap query_codes, key_codes, gradient_codes;
  Rows grad_k, grad_v;  // with a head for each bundle
  QuantizedKeys keys;
  Runs runs;
  Order order;
  int bundles, bundle_heads;  // the query heads are taken in bundles, each within one KV head
  int deterministic;
  Problem problem;
  Terms terms;
  Dropout dropout;
  Mask mask;
};

// One key tile, against all the queries of one bundle that see it.
struct Job {
  Sequence reversed;  // with keys for queries, and queries for keys
  int sequence, batch, bundle, kv_head, key_tile, slice;
  bool exists, has_queries;
  float key_scale;
  KeyTiles tiles[GROUPS];  // of queries, for each warpgroup's keys
};

// Where a query tile's dQ goes.
struct Destination {
  i64 run;  // counted through all slices
  int key_tile;
  u8 runs;       // 0 when there is no more work
  bool follows;  // the key tile before this one has a share in the same sums
};

// What comes with a query tile.
struct Visit {
  int tile, head;
  float slope;
  u8 runs;   // 0 when there is no more work
  u8 patch;  // of the mask
  bool is_last, is_general;
  Mask::Plane mask;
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
  // A tile's destination is needed until both warpgroups have handed in its dQ, long after its stage is free.
  static constexpr int DESTINATIONS = 8;
  static_assert(DESTINATIONS >= Config::stages + 4);

  Operands<KEYS> keys[Config::key_stages];
  OperandTile<KEYS, WIDTH, FP8 ? 1 : 2> values[Config::key_stages];
  Operands<QUERIES> queries[Config::stages], gradients[Config::stages];
  OperandTile<QUERIES, KEYS, 2> score_gradients[2];  // a panel for each warpgroup
  uint4 sums[Config::sum_stages][OWN_QUERIES / 8][GROUP_THREADS];
  uint4 addends[ADDENDS ? Config::stages : 1][2][ADDENDS ? QUERIES : 1];  // to the scores and to dO . v
  Facts facts[Config::stages][RUNS];
  Visit visits[Config::stages];
  Job jobs[2];
  Destination destinations[DESTINATIONS];
  Ring<2> job_ring;
  Ring<Config::key_stages> key_ring;
  Ring<Config::stages> query_ring;
  Barrier inspected[Config::stages];
  // Warpgroup g's share of tile n is item 2n + g. Two warps empty the buffers in turn, each with barriers of its own.
  Ring<2 * GROUPS> sum_ring;

  // For the whole block, before anything else.
  DEVICE void init() {
    constexpr int WARPS = 4 * GROUPS;
    if (threadIdx.x == 0) {
      job_ring.init(1, WARPS), key_ring.init(1, WARPS), query_ring.init(1, WARPS), sum_ring.init(4, 1);
      UNROLL for (Barrier& barrier : inspected) barrier.init(1);
    }
    if (threadIdx.x < DESTINATIONS) destinations[threadIdx.x] = {};
    fence_async_proxy();
    __syncthreads();
  }

  DEVICE Destination& destination(u32 n) { return destinations[n % DESTINATIONS]; }
};
