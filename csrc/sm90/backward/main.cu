// The backward pass on Hopper.
//
// A block keeps 128 keys and values, 64 for each of two warpgroups, and streams one head's queries past them. dK and dV
// stay in registers. dS goes through shared memory to its product with K, which is added to dQ's fp32 sums in memory.
#include "sm90/backward/movers.cuh"
#include "sm90/backward/scores.cuh"

// A warpgroup's counts of what has passed through the rings.
struct Progress {
  u32 keys = 0, queries = 0;
};

// One warpgroup's way through one job.
struct Gradient {
  static constexpr Dtype CHANNEL_TYPE = FP8 ? Dtype::e4m3 : Config::dtype;

  const BackwardParams& p;
  Storage& shared;
  const Job& job;
  const int group;
  Progress& done;
  const int first_key = job.key_tile * KEYS + group * GROUP_ROWS, slice = SLICES > 1 ? uniform(job.slice) : 0;
  float grad_k[SLICE / 2] = {}, grad_v[SLICE / 2] = {};

  DEVICE void run() {
    if (any_lane(job.has_queries)) {
      KeyTiles tiles = job.reversed.key_tiles<QUERIES>(first_key, first_key + GROUP_ROWS);
      if (first_key + GROUP_ROWS > job.reversed.queries.length) tiles.whole = 0;
      shared.key_ring.await(done.keys);
      prepare_keys();
      _Pragma("unroll 1") while (step(done.queries++, tiles)) {}
      shared.key_ring.release(done.keys++);
    }
    store(p.grad_k, grad_k, p.problem.scale, p.problem.head_dim);
    store(p.grad_v, grad_v, Config::dropout ? p.dropout.gain : 1, p.problem.value_dim);
  }

 private:
  // Takes the n-th query tile, and returns whether the job has another.
  DEVICE bool step(u32 n, const KeyTiles& tiles) {
    const u32 stage = n % Config::stages;
    auto &queries = shared.queries[stage], &gradients = shared.gradients[stage];
    shared.query_ring.await(n);
    const Visit& visit = shared.visits[stage];
    const u32 run = threadIdx.x % 32 % RUNS, stored_flags = shared.facts[stage][run].flags;
    const u32 flags = run < visit.destination.runs ? stored_flags : Facts::IDLE;
    const u32 any_flags = __reduce_or_sync(WHOLE_WARP, flags);
    if (__builtin_expect(any_flags & Facts::IDLE, 0)) clear_idle_rows(stage, flags);

    u32 tile[SCORES], products[SCORES], weights[WORDS], score_gradients[WORDS];
    start_products<Config::head_dim>(tile, shared.keys.whole(), queries.whole());
    start_products<Config::value_dim>(products, shared.values, gradients.whole());
    const Scores<Facts> scores{p, job, shared.facts[stage], visit.tile * QUERIES, first_key + first_row()};
    const bool has_mask = MASK && visit.patch & (HOLES | BIASED);
    const bool is_general = any_lane(!tiles.is_whole(visit.tile) | has_mask | any_flags >= Facts::FAR);
    wgmma_wait<1>(), pin(tile);
    scores.weigh(tile, is_general, has_mask, weights);
    // This wait is long over, but it ends a basic block. Otherwise ptxas lifts the next above the exponentials.
    pin(tile), shared.query_ring.await(n);
    wgmma_wait<0>(), pin(products);
    scores.differentiate(products, tile);
    pack_words(products, score_gradients);
    share(score_gradients, n);

    // dV's product runs while the other warpgroup finishes its dS, and dK's while dQ is stored.
    if constexpr (!Config::softcap) scores.pack_weights(tile, weights);
    start_adding(grad_v, weights, gradients);
    const Destination destination = visit.destination;
    const bool goes_on = any_lane(!visit.is_last);
    u32 grad_q[OWN_QUERIES / 2];
    start_query_gradient(grad_q, n);
    start_adding(grad_k, score_gradients, queries);
    wgmma_wait<1>(), pin(grad_q), shared.score_ring.release(n);
    hand_in(grad_q, destination, n);
    wgmma_wait<0>(), pin(grad_k), pin(grad_v), shared.query_ring.release(n);
    return goes_on;
  }

  template <int DIM, class Own, class Streamed>
  DEVICE void start_products(u32 (&tile)[SCORES], const Own& own, const Streamed& streamed) const {
    wgmma_fence();
    UNROLL for (int step = 0; step < DIM * bytes_of(CHANNEL_TYPE) / 32; ++step) {
      Wgmma<QUERIES>::run<CHANNEL_TYPE>(tile, own.columns(step, group * GROUP_ROWS), streamed.columns(step), step > 0);
    }
    wgmma_commit();
  }

  DEVICE void start_adding(float (&sum)[SLICE / 2], u32 (&words)[WORDS], const Operands<QUERIES>& rows) const {
    u32* const bits = reinterpret_cast<u32*>(sum);
    pin(sum), pin(words), wgmma_fence();
    UNROLL for (int step = 0; step < QUERIES / 16; ++step) {
      Wgmma<SLICE>::run<Config::dtype, true>(bits, words + 4 * step, rows.slice(step, slice), true);
    }
    wgmma_commit();
  }

  DEVICE void share(const u32 (&words)[WORDS], u32 n) const {
    constexpr int STEPS = OWN_QUERIES / 16;  // in one tile
    const u32 index = thread() % GROUP_THREADS, row = group * GROUP_ROWS + index / 32 * 16 + index % 16;
    shared.score_ring.await_room(n);
    UNROLL for (int step = 0; step < QUERIES / 16; ++step) {
      char* const place = shared.score_gradients[step / STEPS].piece(row, step % STEPS * 2 + index / 16 % 2);
      store_matrices(shared_address(place), words + 4 * step);
    }
    fence_async_proxy(), __syncwarp(), shared.score_ring.hand_over(n);
  }

  // dQ comes out transposed, so that its 64 rows are channels and a tile may have fewer queries.
  DEVICE void start_query_gradient(u32 (&sum)[OWN_QUERIES / 2], u32 n) const {
    const auto& own = shared.score_gradients[PARTS == 1 ? group : 0];
    shared.score_ring.await(n);
    wgmma_fence();
    UNROLL for (int step = 0; step < KEYS / 16; ++step) {
      const Operand keys = shared.keys.slice(step, slice, PARTS == 1 ? 0 : 64 * group);
      Wgmma<OWN_QUERIES>::run<Config::dtype, true>(sum, keys, own.rows(step), step > 0);
    }
    wgmma_commit();
  }

  DEVICE void hand_in(const u32 (&sum)[OWN_QUERIES / 2], const Destination& destination, u32 n) const {
    RunSums* const runs = shared.sums + (PARTS == 1 ? group * RUNS / GROUPS : 0);
    const u32 index = thread();
    shared.sum_ring.await_room(n + 1);
    UNROLL for (int i = 0; i < OWN_QUERIES / 2; i += 4) {
      float4& word = runs[i / 8].words[PARTS == 1 ? 0 : group][i / 4 % 2][index % GROUP_THREADS];
      reinterpret_cast<uint4&>(word) = {sum[i], sum[i + 1], sum[i + 2], sum[i + 3]};
    }
    shared.destination = destination;  // by every thread: after a branch here ptxas uses no uniform registers
    fence_async_proxy(), __syncwarp(), shared.sum_ring.hand_over(n);
  }

  // A weight of zero does not cancel a NaN. Lane i has the flags of run i. Both warpgroups write the same.
  DEVICE void clear_idle_rows(u32 stage, u32 flags) const {
    _Pragma("unroll 1") for (u32 first = 0; first < QUERIES * WIDTH / 8; first += GROUP_THREADS) {
      const u32 at = first + thread() % GROUP_THREADS, row = at / (WIDTH / 8), piece = at % (WIDTH / 8);
      if (!(__shfl_sync(WHOLE_WARP, flags, row / RUN_ROWS) >> row % RUN_ROWS & 1)) continue;
      shared.queries[stage].clear(row, piece), shared.gradients[stage].clear(row, piece);
      if (piece == 0) shared.facts[stage][row / RUN_ROWS].clear(row % RUN_ROWS);
    }
    fence_async_proxy(), sync_group<GROUPS>(group);
  }

  // Clears the warpgroup's rows that lie past the sequence's end. With FP8 and no softcap the others lose the mean.
  DEVICE void prepare_keys() const {
    constexpr bool CENTERS = FP8 && !Config::softcap;
    constexpr int PIECES = FP8 ? SLICE / 8 : WIDTH / 8;
    const int own_rows = uniform(job.reversed.queries.length) - first_key;
    if (!CENTERS && own_rows >= GROUP_ROWS) return;
    _Pragma("unroll 1") for (u32 first = 0; first < GROUP_ROWS * PIECES; first += GROUP_THREADS) {
      const u32 at = first + thread() % GROUP_THREADS;
      const u32 row = group * GROUP_ROWS + at / PIECES, piece = at % PIECES, channel = slice * SLICE + 8 * piece;
      uint4& key = *reinterpret_cast<uint4*>(shared.keys.tile.piece(row, piece));
      if (int(at / PIECES) >= own_rows) {
        key = {};
        if constexpr (!FP8) *reinterpret_cast<uint4*>(shared.values.piece(row, piece)) = {};
      } else if (CENTERS && channel < p.problem.head_dim) {
        const float* mean = p.keys.mean + (i64(job.sequence) * p.problem.kv_heads + job.kv_head) * p.problem.head_dim;
        float x[8];
        unpack<Config::dtype>(key, x);
        UNROLL for (int c = 0; c < 8; ++c) x[c] -= mean[channel + c];
        auto pair = [&](int c) { return pack<Config::dtype>(x[c], x[c + 1]); };
        key = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
    fence_async_proxy(), sync_group<GROUPS>(group);
  }

  DEVICE void store(const Rows& tensor, const float (&sum)[SLICE / 2], float factor, int channels) const {
    const Span span = job.reversed.queries;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int key = first_key + first_row() + 8 * r;
      u32 words[SLICE / 8];
      UNROLL for (int w = 0; w < SLICE / 8; ++w) {
        words[w] = narrow<Config::dtype>(sum[4 * w + 2 * r] * factor, sum[4 * w + 2 * r + 1] * factor);
      }
      char* const row = tensor.row(job.batch, job.head, span.start + key) + 2 * SLICE * slice;
      store_quad_row(row, words, key < span.rows ? (channels - SLICE * slice) / 8 : 0);
    }
  }
};

DEVICE void compute(const BackwardParams& p, Storage& shared, int group) {
  Progress done;
  for (u32 n = 0;; ++n) {
    shared.job_ring.await(n);
    if (!any_lane(shared.jobs[n % 2].exists)) break;
    Gradient{p, shared, shared.jobs[n % 2], group, done}.run();
    __syncwarp(), shared.job_ring.release(n);
  }
  for (u32 n = done.queries; n < done.queries + 2; ++n) {
    shared.sum_ring.await_room(n + 1);
    shared.destination.runs = 0;
    __syncwarp(), shared.sum_ring.hand_over(n);
  }
}

extern "C" __global__ void __launch_bounds__(GROUP_THREADS * (GROUPS + 1), 1)
NAMED(attn_backward)(const __grid_constant__ BackwardParams p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Storage) <= Config::shared_bytes);
  auto& shared = *reinterpret_cast<Storage*>(memory);
  shared.init();
  // All start with 168 registers a thread. The warpgroup that moves data gives most of its own away.
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<24>();
    if (warp < 2) add_sums(p, shared, warp);
    else if (warp == 2 && elected()) Loader{p, shared}.run();
  } else {
    grow_registers<240>();
    compute(p, shared, warp / 4 - 1);
  }
}
