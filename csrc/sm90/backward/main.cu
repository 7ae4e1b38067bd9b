// The backward pass on Hopper.
//
// A block keeps 128 keys and values, 64 for each of two warpgroups, and streams queries past them. dK and dV stay in
// registers. dS goes through shared memory to its product with K, which is added to dQ's fp32 sums in memory.
#include "ptx/grid.cuh"
#include "sm90/backward/movers.cuh"
#include "sm90/backward/scores.cuh"

// A warpgroup's share of dQ, which needs the dS of both, and so trails the rest of the work from one job into the next.
//
// The warpgroups take turns, so that one works on its scores while the other multiplies. Warpgroup 1 is half a step
// ahead. When it starts on tile n, the latest whole dS is that of tile n - 2; for warpgroup 0 it is that of n - 1. To
// pass turn n says that the own dS of tile n is in shared memory, and that the own dQ of tile n - group is done. Turn n
// is taken before the dQ of tile n. So neither overwrites a dS that the other still reads.
struct QueryGradient {
  using Sum = u32[OWN_QUERIES / 2];

  Storage& shared;
  const u32 group;
  u32 begun = 0, passed = 0, summed = 0;  // tiles
  u32 jobs = 0, end = 0;                  // that have ended, not counting the empty ones, and their tiles
  u32 slice = 0;
  static_assert(SLICES == 1 || Config::key_stages == 1);

  DEVICE bool is_due() const { return summed + group < begun; }
  DEVICE void take_turn() const { named_sync<GROUPS * GROUP_THREADS>(1 + group); }
  DEVICE void pass_turn() { named_arrive<GROUPS * GROUP_THREADS>(2 - group), ++passed; }

  // dQ comes out transposed, so that its 64 rows are channels and a tile may have fewer queries.
  DEVICE void start(Sum& sum) const {
    const u32 stage = (jobs - (summed < end)) % Config::key_stages;
    claim(sum), wgmma_fence();
    UNROLL for (int step = 0; step < KEYS / 16; ++step) {
      const Operand keys = shared.keys[stage].slice(step, slice, PARTS == 1 ? 0 : 64 * group);
      const Operand own = shared.score_gradients[summed % 2].columns(step, PARTS == 1 ? group * OWN_QUERIES : 0);
      Wgmma<OWN_QUERIES>::run<Config::dtype, false, true>(sum, keys, own, step > 0);
    }
    wgmma_commit();
  }

  DEVICE void hand_in(const Sum& sum) {
    const u32 item = 2 * summed + group, index = thread() % GROUP_THREADS;
    if (++summed == end) shared.key_ring.release(jobs - 1);
    shared.sum_ring.await_room(item + 2 * GROUPS - Config::sum_stages);
    UNROLL for (int i = 0; i < OWN_QUERIES / 2; i += 4) {
      shared.sums[group % Config::sum_stages][i / 4][index] = {sum[i], sum[i + 1], sum[i + 2], sum[i + 3]};
    }
    fence_async_proxy(), __syncwarp(), shared.sum_ring.hand_over(item);
  }

  // Finishes the jobs that have ended.
  DEVICE void catch_up() {
    _Pragma("unroll 1") while (summed < end) {
      if (group == 1 && passed == summed) pass_turn();
      Sum sum;
      take_turn(), start(sum);
      wgmma_wait<0>(), pin(sum);
      if (group == 0) pass_turn();
      hand_in(sum);
    }
  }

  // Frees the stage that the next job's keys go to.
  DEVICE void end_job() {
    if constexpr (Config::key_stages > 1) catch_up();
    ++jobs, end = begun;
    if constexpr (Config::key_stages == 1) catch_up();
  }
};

// One warpgroup's way through one job.
struct Gradient {
  static constexpr Dtype CHANNEL_TYPE = FP8 ? Dtype::e4m3 : Config::dtype;

  const BackwardParams& p;
  Storage& shared;
  const Job& job;
  QueryGradient& grad_q;
  const int group = grad_q.group, slice = SLICES > 1 ? uniform(job.slice) : 0;
  Operands<KEYS>& keys = shared.keys[grad_q.jobs % Config::key_stages];
  OperandTile<KEYS, WIDTH, FP8 ? 1 : 2>& values = shared.values[grad_q.jobs % Config::key_stages];
  float grad_k[SLICE / 2] = {}, grad_v[SLICE / 2] = {};

  DEVICE void run() {
    if (any_lane(job.has_queries)) {
      shared.key_ring.await(grad_q.jobs);
      grad_q.slice = slice;
      prepare_keys();
      _Pragma("unroll 1") while (step(grad_q.begun)) {}
      grad_q.end_job();
    }
    store(p.grad_k, grad_k, p.problem.scale, p.problem.head_dim);
    store(p.grad_v, grad_v, Config::dropout ? p.dropout.gain : 1, p.problem.value_dim);
  }

 private:
  DEVICE int first_key() const { return job.key_tile * KEYS + group * GROUP_ROWS; }

  // Takes the n-th query tile, and returns whether the job has another.
  DEVICE bool step(u32 n) {
    const u32 stage = n % Config::stages;
    auto &queries = shared.queries[stage], &gradients = shared.gradients[stage];

    // An earlier tile's dQ is stored while the scores' product runs. ptxas allows no branch round a wgmma here, so if
    // none is due one is computed in vain.
    u32 sum[OWN_QUERIES / 2], tile[SCORES], products[SCORES];
    const bool is_due = grad_q.is_due();
    if (is_due) grad_q.take_turn();
    grad_q.start(sum);
    shared.inspected[stage].wait(n / Config::stages & 1);
    start_products<Config::head_dim>(tile, keys.whole(), queries.whole(), n, 0);
    wgmma_wait<1>(), pin(sum);
    if (is_due) grad_q.hand_in(sum);
    // Narrow heads have more to do on the scores than on the tensor cores, so there the turn is shorter.
    if (WIDTH == 64 && grad_q.passed < n) grad_q.pass_turn();
    start_products<Config::value_dim>(products, values, gradients.whole(), n, 1);
    if (WIDTH > 64 && grad_q.passed < n) grad_q.pass_turn();

    const Visit& visit = shared.visits[stage];
    Scores<Facts> scores{p, job, visit, shared.facts[stage], first_key() + first_row()};
    const bool has_edge = any_lane(!job.tiles[group].is_whole(visit.tile)), goes_on = any_lane(!visit.is_last);
    const bool is_general = any_lane(visit.is_general);
    const uint2 shown = has_edge ? scores.visible() : uint2{};
    sync_group<GROUPS>(group);  // none of its warps still reads the dS that is about to be replaced
    wgmma_wait<0>(), pin(tile), pin(products);
    scores.adjust(tile, has_edge, shown, is_general);

    // Each run of queries is one term of dV and dK, whose products run beside the next run's exponentials.
    pin(grad_k), pin(grad_v);
    auto next = scores.queries(0);
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const auto own = next;
      if (run + 1 < RUNS) next = scores.queries(run + 1);
      u32 weights[RUN_WORDS], score_gradients[RUN_WORDS];
      scores.differentiate(run, own, tile, products, weights, score_gradients);
      pin(weights), pin(score_gradients), share(score_gradients, n, run, scores.index), wgmma_fence();
      start_adding(grad_v, weights, gradients.slice(run, slice));
      start_adding(grad_k, score_gradients, queries.slice(run, slice));
    }
    wgmma_commit(), fence_async_proxy();
    wgmma_wait<0>(), pin(grad_k), pin(grad_v), shared.query_ring.release(n), ++grad_q.begun;
    return goes_on;
  }

  template <int DIM, class Own, class Streamed>
  DEVICE void start_products(u32 (&tile)[SCORES], const Own& own, const Streamed& streamed, u32 n, int which) const {
    u32 ones[4] = {0x3f803f80, 0x3f803f80, 0, 0};  // in bf16, for the first half of a term
    if constexpr (ADDENDS) pin(ones);
    claim(tile), wgmma_fence();
    UNROLL for (int step = 0; step < DIM * bytes_of(CHANNEL_TYPE) / 32; ++step) {
      Wgmma<QUERIES>::run<CHANNEL_TYPE>(tile, own.columns(step, group * GROUP_ROWS), streamed.columns(step), step > 0);
    }
    if constexpr (ADDENDS) {
      Wgmma<QUERIES>::run<Dtype::bf16>(tile, ones, Operand::repeated(shared.addends[n % Config::stages][which]), true);
    }
    wgmma_commit();
  }

  static DEVICE void start_adding(float (&sum)[SLICE / 2], const u32 (&words)[RUN_WORDS], Operand rows) {
    Wgmma<SLICE>::run<Config::dtype, true>(reinterpret_cast<u32*>(sum), words, rows, true);
  }

  // Stores a run of dS with a row for each query. `index` is the thread's in its warpgroup.
  DEVICE void share(const u32 (&words)[RUN_WORDS], u32 n, int run, u32 index) const {
    const u32 row = index % 8 + index / 16 % 2 * 8, piece = index / 32 * 2 + index / 8 % 2;
    const u32 first = shared_address(shared.score_gradients[n % 2].panels[group]) + 128 * row + 16 * (piece ^ row % 8);
    store_matrices<true>(first + 128 * RUN_ROWS * run, words);
  }

  // Clears the warpgroup's rows that lie past the sequence's end. With FP8 and no softcap the others lose the mean.
  DEVICE void prepare_keys() const {
    constexpr bool CENTERS = FP8 && !Config::softcap;
    constexpr int PIECES = FP8 ? SLICE / 8 : WIDTH / 8;
    const int own_rows = uniform(job.reversed.queries.length) - uniform(first_key());
    if (!CENTERS && own_rows >= GROUP_ROWS) return;
    _Pragma("unroll 1") for (u32 first = 0; first < GROUP_ROWS * PIECES; first += GROUP_THREADS) {
      const u32 at = first + thread() % GROUP_THREADS;
      const u32 row = group * GROUP_ROWS + at / PIECES, piece = at % PIECES, channel = slice * SLICE + 8 * piece;
      uint4& key = *reinterpret_cast<uint4*>(keys.tile.piece(row, piece));
      if (int(at / PIECES) >= own_rows) {
        key = {};
        if constexpr (!FP8) *reinterpret_cast<uint4*>(values.piece(row, piece)) = {};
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

  // All the shuffles come before the first store, so that their latencies overlap.
  DEVICE void store(const Rows& tensor, const float (&sum)[SLICE / 2], float factor, int channels) const {
    const Span span = job.reversed.queries;
    const int t = quad_lane(), pieces = (channels - SLICE * slice) / 8;
    u32 words[2][SLICE / 8];
    UNROLL for (int i = 0; i < SLICE / 2; i += 2) {
      words[row_of(i)][i / 4] = narrow<Config::dtype>(sum[i] * factor, sum[i + 1] * factor);
    }
    UNROLL for (int i = 0; i < SLICE / 4; i += 4) transpose_in_quad(words[i / (SLICE / 8)] + i % (SLICE / 8), t);
    pin(words[0]), pin(words[1]);
    UNROLL for (int r = 0; r < 2; ++r) {
      const int key = first_key() + first_row() + 8 * r;
      uint4* const row = reinterpret_cast<uint4*>(tensor.row(job.batch, job.bundle, span.start + key));
      UNROLL for (int at = 0; at < SLICE / 8; at += 4) {
        const u32* w = words[r] + at;
        if (key < span.rows && at + t < pieces) row[SLICE / 8 * slice + at + t] = {w[0], w[1], w[2], w[3]};
      }
    }
  }
};

DEVICE void compute(const BackwardParams& p, Storage& shared, u32 group) {
  QueryGradient grad_q{shared, group};
  for (u32 n = 0;; ++n) {
    shared.job_ring.await(n);
    if (!any_lane(shared.jobs[n % 2].exists)) break;
    Gradient{p, shared, shared.jobs[n % 2], grad_q}.run();
    __syncwarp(), shared.job_ring.release(n);
  }
  if constexpr (Config::key_stages > 1) grad_q.catch_up();
  // Each of the two warps that add the sums gets an item with no runs.
  for (u32 n = grad_q.begun; group == 0 && n < grad_q.begun + 2; ++n) {
    shared.sum_ring.await_room(2 * n), shared.sum_ring.hand_over(2 * n);
  }
}

extern "C" __global__ void __launch_bounds__(GROUP_THREADS * (GROUPS + 1), 1)
NAMED(attn_backward)(const __grid_constant__ BackwardParams p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Storage) <= Config::shared_bytes);
  auto& shared = *reinterpret_cast<Storage*>(memory);
  shared.init();
  await_previous_grid(), let_next_grid_start();
  // All start with 168 registers a thread. The warpgroup that moves data gives most of its own away.
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<24>();
    if (warp < 2) add_sums(p, shared, warp);
    else if (warp == 3) inspect_queries(p, shared);
    else if (elected()) Loader{p, shared}.run();
  } else {
    grow_registers<240>();
    compute(p, shared, warp / 4 - 1);
  }
}
