// Attention of a few queries to a KV cache, at the speed of memory.
//
// The work of all sequences is laid end to end, and cut into equal shares. A worker takes one share, with a block for
// each KV head, so that neighbouring heads are read at the same time. In a block each warp has 16 rows, and one slice
// of the values' channels.
#include "attention/locate.cuh"
#include "attention/tile.cuh"
#include "cache/gather.cuh"
#include "cache/merge.cuh"
#include "cache/products.cuh"

constexpr int WARPS = Config::row_warps * Config::slices, ITEM_BYTES = bytes_of(Config::cache_type);
// The channels that are computed with.
constexpr int KEY_DIM = 32 * ceil_div(Config::head_dim, 32);
constexpr int SLICE = 32 * ceil_div(Config::value_dim, 32 * Config::slices), VALUE_DIM = SLICE * Config::slices;

struct DecodeStorage {
  Tile<TILE_KEYS, KEY_DIM, ITEM_BYTES> keys[Config::stages];
  Tile<TILE_KEYS, VALUE_DIM, ITEM_BYTES> values[Config::stages];
  Tile<TILE_ROWS, KEY_DIM, 2> queries;
  Tile<TILE_ROWS, VALUE_DIM, 2> value_queries;  // has memory only with qv
};

// One tile of a sequence's rows, against a run of its key tiles.
struct Run {
  const DecodeParams& p;
  DecodeStorage& shared;
  const CachedSequence& sequence;
  const int index, kv_head;
  const u32 first_row;
  const int first_tile, end_tile;
  const int warp = WARPS > 1 ? uniform(threadIdx.x / 32) : 0;
  const int warp_row = warp / Config::slices * 16, slice = warp % Config::slices;
  const u32 rows = sequence.queries.length * p.group.value - first_row;  // from the tile's first to the sequence's last
  bool faulty = sequence.faulty | has_bad_unseen_page();
  RowSoftmax softmax;
  ValueSums<SLICE> sums;

  // The first steps only start loading.
  DEVICE void attend() {
    if (first_tile >= end_tile) return await_previous_grid();
    Slot next = slot(first_tile);
    await_previous_grid();
    Rules rules{sequence};
    _Pragma("unroll 1") for (int tile = first_tile - Config::stages, stage = 0; tile < end_tile; ++tile) {
      if (tile >= first_tile) {
        await_copies<Config::stages - 1>(), __syncthreads();
        if (FP8_CACHE && tile == first_tile) match_queries(rules);
        if (warp_row < rows && tile >= rules.tiles.begin && tile < rules.tiles.end) add_tile(tile, stage, rules);
        __syncthreads();
      }
      // A page id is asked for a whole step before it is needed, and ahead of the copies that it would queue behind.
      const Slot due = next;
      next = slot(tile + Config::stages + 1);
      if (tile + Config::stages < end_tile) load(due, stage);
      if (tile == first_tile - Config::stages) load_queries(), set(rules);
      commit_copies();
      stage = stage == Config::stages - 1 ? 0 : stage + 1;
    }
  }

  DEVICE void store(bool starts_row, int worker, int followers) const {
    const float poison = any_lane(faulty) ? not_a_number() : 0;
    UNROLL for (int r = 0; r < 2; ++r) {
      const u32 row = quad() + 8 * r;
      const float total = sum_over<4>(softmax.sum[r]) + poison;
      if (warp_row + row >= rows) continue;
      const Token token = p.problem.queries.token(index, sequence.queries, query(row));
      const i64 piece = starts_row ? p.first_piece(token, head(row)) : p.later_piece(worker, kv_head, warp_row + row);
      if (slice == 0 && quad_lane() == 0) p.notes[piece] = {softmax.top[r], total, worker, followers};
      const int first_channel = slice * SLICE, channels = Config::value_dim - first_channel;
      if (starts_row && followers == 0) {
        Ending ending(p, token, head(row), slice == 0 && quad_lane() == 0);
        ending.close(softmax.top[r], total);
        sums.for_each_run(r, channels, [&](int at, const auto& run) { ending.write(first_channel + at, run); });
      } else {
        float* const stored = p.sums + piece * Config::value_dim + first_channel;
        sums.for_each_run(r, channels, [&](int at, const auto& run) { store_floats(stored + at, run); });
      }
    }
  }

 private:
  // What makes scores of the products of a thread's two rows.
  struct Rules {
    const Sequence& sequence;
    int query[2];
    KeyTiles tiles;  // of the whole warp
    float key_factor[2], value_factor[2], slope[2];
  };

  // As Softmax::step takes it.
  struct TileMask {
    const Rules& rules;
    int first_key;
    bool is_whole;
    u32 shown[2];

    DEVICE bool general() const { return !is_whole; }
    DEVICE bool has_holes() const { return false; }
    DEVICE void apply(u32 (&scores)[RowSoftmax::SCORES]) const {
      auto visible = [&](int r) { return visible_keys(rules.sequence, rules.query[r], first_key); };
      hide<MINUS_INFINITY>(scores, {visible(0), visible(1)});
    }
  };

  // Of one of the warp's rows. Those past the sequence's last stand for its last query.
  DEVICE int query(u32 row) const { return min((first_row + warp_row + row) / p.group, sequence.queries.length - 1u); }
  DEVICE int head(u32 row) const { return kv_head * p.group.value + (first_row + warp_row + row) % p.group; }

  DEVICE void set(Rules& rules) const {
    rules.tiles = sequence.key_tiles<TILE_KEYS>(query(0), query(15) + 1);
    auto descale = [&](const HeadTable& table) { return FP8_CACHE ? table.at(index, kv_head) : 1; };
    const float scale = p.problem.scale * descale(p.terms.q_descale);
    UNROLL for (int r = 0; r < 2; ++r) {
      rules.query[r] = query(quad() + 8 * r), rules.key_factor[r] = scale * descale(p.terms.k_descale);
      if constexpr (Config::qv) rules.value_factor[r] = scale * descale(p.terms.v_descale);
      if constexpr (Config::alibi) rules.slope[r] = p.terms.slopes.at(index, head(quad() + 8 * r));
    }
  }

  DEVICE void match_queries(Rules& rules) const {
    match_fp8_keys<KEY_DIM>(shared.queries, warp_row, slice == 0, rules.key_factor);
    if constexpr (Config::qv) match_fp8_keys<VALUE_DIM>(shared.value_queries, warp_row, slice == 0, rules.value_factor);
  }

  // The other pages are checked as they are read.
  DEVICE bool has_bad_unseen_page() const {
    return p.cache.has_bad_page<32, 1>(sequence.row, sequence.first_used(), sequence.keys.start, lane());
  }

  // Of the lane's own key.
  DEVICE Slot slot(int tile) const {
    const int key = tile * TILE_KEYS + lane();
    return p.cache.slot(sequence.row, sequence.keys.start + key, tile < end_tile && key < sequence.keys.length);
  }

  DEVICE void load_queries() const {
    const int row = lane() % 16;
    const Token token = p.problem.queries.token(index, sequence.queries, query(row));
    auto fetch = [&](auto& tile, const Rows& source, int dim) {
      const char* own = source.row(token.batch, head(row), token.row);
      gather<16, Config::slices>(tile, warp_row, slice).start(warp_row + row < rows ? own : nullptr, 2 * dim);
    };
    fetch(shared.queries, p.q, Config::head_dim);
    if constexpr (Config::qv) fetch(shared.value_queries, p.qv, Config::value_dim);
  }

  DEVICE void load(Slot slot, int stage) {
    auto fetch = [&](auto& tile, const Rows& cache, int dim) {
      const char* own = p.cache.address(cache, kv_head, slot);
      gather<TILE_KEYS, WARPS>(tile, 0, warp).template start<16, true>(own, ITEM_BYTES * dim);
    };
    faulty |= p.cache.is_bad(slot);
    fetch(shared.keys[stage], p.cache.k, Config::head_dim);
    fetch(shared.values[stage], p.cache.v, Config::value_dim);
  }

  DEVICE void add_tile(int number, int stage, const Rules& rules) {
    // Only the softmax's general way suits a negative scale.
    const bool positive = rules.key_factor[0] >= 0 & rules.key_factor[1] >= 0;
    const TileMask mask{rules, number * TILE_KEYS, rules.tiles.is_whole(number) && positive};
    const u32 own = lane();
    float products[RowSoftmax::SCORES] = {}, factor[2] = {rules.key_factor[0], rules.key_factor[1]};
    add_scores<KEY_DIM>(products, shared.queries, warp_row, shared.keys[stage], own);
    if constexpr (Config::qv) {
      float more[RowSoftmax::SCORES] = {};
      add_scores<VALUE_DIM>(more, shared.value_queries, warp_row, shared.values[stage], own);
      UNROLL for (int i = 0; i < RowSoftmax::SCORES; ++i) {
        products[i] = fmaf(products[i], factor[row_of(i)], more[i] * rules.value_factor[row_of(i)]);
      }
      factor[0] = factor[1] = 1;
    }
    u32 tile[RowSoftmax::SCORES], weights[RowSoftmax::WEIGHT_WORDS];
    UNROLL for (int i = 0; i < RowSoftmax::SCORES; ++i) tile[i] = __float_as_uint(products[i]);
    if constexpr (Config::softcap) p.terms.cap<false, false>(tile, factor, {});
    if constexpr (Config::alibi) {
      const int distance = rules.query[0] + sequence.diagonal - mask.first_key;
      add_alibi<false>(tile, factor, rules.slope, distance, rules.query[1] - rules.query[0]);
    }
    softmax.step(tile, factor, mask, [&](const float(&decay)[2]) { sums.rescale(decay); });
    RowSoftmax::pack_weights(tile, weights);
    sums.add(weights, shared.values[stage], slice * SLICE, own);
  }
};

// A sequence's work is a stint for each tile of its rows. A stint is counted in key tiles, after a few that stand for
// the time that starting takes. So even a stint with no keys has a worker.
struct Stints {
  static constexpr int STARTING_TILES = 1;
  u32 count, length;

  DEVICE Stints(const DecodeParams& p, const Sequence& sequence) {
    const int queries = sequence.queries.length;
    count = queries < p.cache.long_queries ? ceil_div(queries * p.group.value, TILE_ROWS) : 0;
    length = STARTING_TILES + ceil_div(sequence.keys.length, TILE_KEYS);
  }
};

// Finding a share and starting on it takes two microseconds. Meanwhile memory can deliver tiles that some worker will
// want: the first of each sequence.
DEVICE void warm_up(const DecodeParams& p, u32 worker, int kv_head) {
  const CachedSequence sequence = p.cache.sequence(p.problem, worker % p.batch);
  const int key = worker / p.batch * TILE_KEYS + lane();
  const Slot slot = p.cache.slot(sequence.row, sequence.keys.start + key, key < sequence.keys.length);
  if (const char* row = p.cache.address(p.cache.k, kv_head, slot)) {
    prefetch<Config::head_dim * ITEM_BYTES>(row);
    prefetch<Config::value_dim * ITEM_BYTES>(p.cache.address(p.cache.v, kv_head, slot));
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, Config::blocks)
NAMED(attn_decode)(const __grid_constant__ DecodeParams p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(DecodeStorage) <= Config::shared_bytes + !Config::qv * sizeof(DecodeStorage::value_queries));
  auto& shared = *reinterpret_cast<DecodeStorage*>(memory);
  const int worker = blockIdx.x / p.kv_heads, kv_head = blockIdx.x % p.kv_heads;
  prefetch<sizeof(int)>(p.cache.lengths + min(8 * lane(), p.problem.queries.sequences - 1));
  if (!p.follows_append) await_previous_grid();
  let_next_grid_start();
  if (threadIdx.x < 32) warm_up(p, worker, kv_head);

  auto cost = [&](int index) {
    const Stints stints(p, p.cache.sequence(p.problem, index));
    return i64(stints.count) * stints.length;
  };
  u64 share;
  auto [index, offset] = locate(p.problem.queries.sequences, cost, [&](u64 total) {
    return worker * (share = (total + p.workers - 1) / p.workers);
  });
  for (u64 left = share; left > 0 && index < p.problem.queries.sequences; ++index, offset = 0) {
    const CachedSequence sequence = p.cache.sequence(p.problem, index);
    const Stints stints(p, sequence);
    if (stints.count == 0) index = walk_to({index, 0}, p.problem.queries.sequences, cost).sequence - 1;
    for (u32 stint = offset / stints.length, at = offset % stints.length; left > 0 && stint < stints.count; ++stint) {
      // Unless stints may be split, each goes to the worker in whose share it starts.
      const u32 own = min(u64(stints.length - at), left), end = p.splits ? at + own : stints.length;
      if (p.splits || at == 0) {
        const int first_tile = max(int(at) - stints.STARTING_TILES, 0), end_tile = end - stints.STARTING_TILES;
        Run run{p, shared, sequence, index, kv_head, stint * TILE_ROWS, first_tile, end_tile};
        run.attend();
        run.store(at == 0, worker, (stints.length - end + share - 1) / share);
      }
      left -= own, at = 0;
    }
  }
  await_previous_grid();  // or this grid could end before it
}
