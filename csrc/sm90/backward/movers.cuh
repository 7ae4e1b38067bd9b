// The backward's traffic: one thread takes jobs and loads their operands, a warp inspects each query tile, and two
// warps add dQ to its sums in memory.
#pragma once
#include "sm90/backward/storage.cuh"

// A query tile of one head.
struct Stop {
  int tile, head;
};

struct Loader {
  const BackwardParams& p;
  Storage& shared;
  u32 loaded_keys = 0, streamed = 0;

  // Jobs are taken strictly in order, so that one which has to wait for its turn waits for one that has started.
  DEVICE void run() {
    for (u32 n = 0;; ++n) {
      shared.job_ring.await_room(n);
      Job& job = shared.jobs[n % 2];
      u32 number;
      do number = atomicAdd(p.order.taken, 1);
      while ((job.exists = number < p.order.jobs) && !describe(number, job));
      if (!job.exists) return stop_all(n);
      _Pragma("unroll 1") for (int group = 0; group < GROUPS; ++group) {
        const int first = job.key_tile * KEYS + group * GROUP_ROWS;
        job.tiles[group] = job.reversed.key_tiles<QUERIES>(first, first + GROUP_ROWS);
        if (first + GROUP_ROWS > job.reversed.queries.length) job.tiles[group].whole = 0;
      }
      const KeyTiles tiles = job.reversed.key_tiles<QUERIES>(job.key_tile * KEYS, (job.key_tile + 1) * KEYS);
      // All key tiles start from the last queries, and so meet each query tile in the same order.
      Stop stop = after({tiles.end, (job.bundle + 1) * p.bundle_heads - 1}, job, tiles.begin);
      job.has_queries = stop.tile >= tiles.begin;
      shared.job_ring.announce(n, 0);
      const bool follows = p.runs.turns && has_previous_job(job);
      _Pragma("unroll 1") for (bool is_first = true; stop.tile >= tiles.begin; is_first = false) {
        const Stop next = after(stop, job, tiles.begin);
        if (is_first && Config::key_stages > 1) load_keys(job);
        load_queries(job, stop, next.tile < tiles.begin, follows);
        if (is_first && Config::key_stages == 1) load_keys(job);
        stop = next;
      }
    }
  }

 private:
  DEVICE void stop_all(u32 jobs) {
    shared.query_ring.await_room(streamed);
    shared.visits[streamed % Config::stages].runs = 0;
    shared.destination(streamed).runs = shared.destination(streamed + 1).runs = 0;
    shared.query_ring.announce(streamed, 0), shared.job_ring.announce(jobs, 0);
  }

  DEVICE u32 key_slots() const { return p.problem.keys.total / KEYS + p.problem.keys.sequences + 2; }

  // In the quantized forms.
  DEVICE u32 block(const Job& job) const {
    return job.key_tile + (Config::packed ? p.problem.keys.first_slot<KEYS>(job.sequence) : 0);
  }

  // Returns whether the tile has any keys.
  DEVICE bool describe(u32 number, Job& job) const {
    job.slice = number % SLICES, number /= SLICES;
    if constexpr (Config::packed) {
      const int slot = number % key_slots() - 1;
      job.sequence = p.problem.keys.sequence_of<KEYS>(slot), job.batch = 0, job.bundle = number / key_slots();
      job.key_tile = slot - p.problem.keys.first_slot<KEYS>(job.sequence);
    } else {
      const auto [bundle, key_tile] = p.order.place(number);
      if (u32(bundle) >= p.problem.keys.sequences * p.bundles) return false;
      job.sequence = job.batch = bundle / p.bundles, job.bundle = bundle % p.bundles, job.key_tile = key_tile;
    }
    job.kv_head = u32(job.bundle) / (u32(p.bundles) / p.problem.kv_heads);
    job.reversed = p.problem.sequence<Config::packed>(job.sequence).reversed();
    if (job.key_tile * KEYS >= job.reversed.queries.length) return job.key_tile * KEYS < job.reversed.queries.rows;
    if constexpr (FP8) {
      const u32 blocks = Config::packed ? key_slots() - 2 : ceil_div(p.problem.keys.total, KEYS);
      job.key_scale = p.keys.scale[(i64(job.batch) * p.problem.kv_heads + job.kv_head) * blocks + block(job)];
    }
    return true;
  }

  // If cu_seqlens_k falls somewhere, the key tile before this one may have no job, and must not be waited for.
  DEVICE bool has_previous_job(const Job& job) const {
    return !Config::packed || p.problem.keys.sequence_of<KEYS>(block(job) - 1) == job.sequence;
  }

  DEVICE u32 patch(const Job& job, Stop stop) const {
    return MASK ? p.mask.patch(p.mask.plane(job.sequence, stop.head), stop.tile * QUERIES, job.key_tile * KEYS) : 0;
  }

  // The next stop that the mask does not hide: the bundle's other heads, then the tile before. To keep the turns
  // simple, a call that has them skips none.
  DEVICE Stop after(Stop stop, const Job& job, int first_tile) const {
    _Pragma("unroll 1") do {
      if (++stop.head == (job.bundle + 1) * p.bundle_heads) --stop.tile, stop.head -= p.bundle_heads;
    } while (MASK && !p.runs.turns && stop.tile >= first_tile && !(patch(job, stop) & SEEN));
    return stop;
  }

  DEVICE void load_queries(const Job& job, Stop stop, bool is_last, bool follows) {
    const auto [tile, head] = stop;
    const Span span = job.reversed.keys;
    const u32 stage = streamed % Config::stages, first = tile * QUERIES;
    const i64 run = p.runs.first(p.problem, job.sequence, head) + tile * RUNS;
    const int runs = min(RUNS, ceil_div(span.length - first, RUN_ROWS));
    follows &= job.reversed.reversed().first_key(first) < job.key_tile * KEYS;
    const u32 flags = patch(job, stop);
    shared.query_ring.await_room(streamed);
    shared.destination(streamed) = {job.slice * p.runs.count + run, job.key_tile, u8(runs), follows};
    Visit& visit = shared.visits[stage];
    visit.tile = tile, visit.head = head, visit.runs = runs, visit.patch = flags, visit.is_last = is_last;
    if constexpr (Config::alibi) visit.slope = p.terms.slopes.at(job.sequence, head);
    if constexpr (MASK) visit.mask = p.mask.plane(job.sequence, head);
    const int bytes = 2 * Operands<QUERIES>::LOADED_BYTES + runs * sizeof(Facts);
    Barrier& loaded = shared.query_ring.announce(streamed++, bytes);
    const int plane = job.batch * p.problem.heads + head, code_row = (run - plane * p.runs.slots) * RUN_ROWS;
    load(shared.queries[stage], p.q, p.query_codes, loaded, job, head, span.start + first, code_row);
    load(shared.gradients[stage], p.grad_out, p.gradient_codes, loaded, job, head, span.start + first, code_row);
    load_bytes(shared.facts[stage], p.runs.facts + run, runs * sizeof(Facts), loaded);
  }

  DEVICE void load_keys(const Job& job) {
    const int row = job.reversed.queries.start + job.key_tile * KEYS, code_row = block(job) * KEYS;
    shared.key_ring.await_room(loaded_keys);
    auto& keys = shared.keys[loaded_keys % Config::key_stages];
    auto& values = shared.values[loaded_keys % Config::key_stages];
    Barrier& loaded = shared.key_ring.announce(loaded_keys++, keys.LOADED_BYTES + values.LOADED_BYTES);
    load(keys, p.k, p.key_codes, loaded, job, job.kv_head, row, code_row);
    values.load(p.v, loaded, job.batch, job.kv_head, FP8 ? code_row : row);
  }

  template <class Both>
  static DEVICE void load(Both& operands, const TensorMap& map, const TensorMap& codes, Barrier& loaded, const Job& job,
                          int head, int row, int code_row) {
    operands.tile.load(map, loaded, job.batch, head, row, FP8 ? job.slice * SLICE : 0);
    if constexpr (FP8) operands.codes.load(codes, loaded, job.batch, head, code_row);
  }
};

// Eight bf16 numbers that add up to x.
DEVICE uint4 addend(float x) {
  auto head = [](float y) { return __uint_as_float(__float_as_uint(y) & 0xffff0000); };
  const float rest = x - head(x);
  return {narrow<Dtype::bf16>(head(x), head(rest)), narrow<Dtype::bf16>(rest - head(rest), 0), 0, 0};
}

// For a whole warp. It clears the rows that have no gradient, since a weight of zero does not cancel a NaN.
DEVICE void inspect_queries(const BackwardParams& p, Storage& shared) {
  for (u32 n = 0;; ++n) {
    const u32 stage = n % Config::stages, run = lane() % RUNS;
    Visit& visit = shared.visits[stage];
    shared.query_ring.await(n);
    const u32 stored_flags = shared.facts[stage][run].flags, runs = visit.runs;
    if (runs == 0) return;
    const u32 flags = run < runs ? stored_flags : Facts::IDLE, any_flags = __reduce_or_sync(WHOLE_WARP, flags);
    // A hidden score's -inf, and an addend, have to keep their meaning when they are scaled.
    const bool is_general = any_flags >= Facts::FAR || !(p.problem.scale > 1e-30f && p.problem.scale < 1e30f);
    visit.is_general = is_general || (MASK && visit.patch & (HOLES | BIASED));
    if (any_flags & Facts::IDLE) {
      _Pragma("unroll 1") for (u32 first = 0; first < QUERIES; first += 32) {
        const u32 row = first + lane();
        const u32 idle = __shfl_sync(WHOLE_WARP, flags, row / RUN_ROWS) >> row % RUN_ROWS & 1;
        if (!idle || row >= QUERIES) continue;
        _Pragma("unroll 2") for (u32 piece = 0; piece < WIDTH / 8; ++piece) {
          shared.queries[stage].clear(row, piece), shared.gradients[stage].clear(row, piece);
        }
        shared.facts[stage][row / RUN_ROWS].clear(row % RUN_ROWS);
      }
      fence_async_proxy();
    }
    if constexpr (ADDENDS) {
      const float inverse_gain = __fdividef(1, p.problem.scale * LOG2_E);
      _Pragma("unroll 2") for (u32 row = lane(); row < QUERIES; row += 32) {
        const Facts& facts = shared.facts[stage][row / RUN_ROWS];
        const float offset = max_nan(facts.offset[row % RUN_ROWS], -1e4f), delta = facts.delta[row % RUN_ROWS];
        shared.addends[stage][0][row] = addend(is_general ? 0 : offset * inverse_gain);
        shared.addends[stage][1][row] = addend(-delta);
      }
      fence_async_proxy();
    }
    __syncwarp(), shared.inspected[stage].arrive_as_warp();
  }
}

// Where the sums have turns, the first key tile stores its share, and so nothing has to clear them.
DEVICE void send_share(const BackwardParams& p, const Storage& shared, const Destination& to, u32 group) {
  auto send = [&](void* sums, const void* share, u32 bytes) {
    if (p.runs.turns && !to.follows) store_bytes(sums, share, bytes);
    else add_floats(sums, share, bytes);
  };
  RunSums* const sums = p.runs.sums + to.run;
  const auto& share = shared.sums[group % Config::sum_stages];
  if constexpr (PARTS == 1) {
    const int first = group * RUNS / GROUPS, runs = min(to.runs - first, RUNS / GROUPS);
    if (runs > 0) send(sums + first, share, runs * sizeof(RunSums));
  } else {
    _Pragma("unroll 1") for (int run = 0; run < to.runs; ++run) {
      send(sums[run].words[group], share[2 * run], sizeof(RunSums) / PARTS);
    }
  }
}

// For a whole warp, which takes every other tile from `n` on: waiting for a turn and passing it on take longer than
// computing a tile does.
DEVICE void add_sums(const BackwardParams& p, Storage& shared, u32 n) {
  const bool leads = lane() == 0;
  for (;; n += 2) {
    // As a rule the destination is known by now, and its turn has come. An old one does no harm.
    const i64 likely_run = shared.destination(n).run;
    int turn = leads && p.runs.turns ? acquire_turn(p.runs.turns + likely_run) : 0;
    shared.sum_ring.await(2 * n);
    const Destination to = shared.destination(n);
    if (to.runs == 0) return await_stores<false>();
    if (leads && to.follows) {
      if (to.run != likely_run) turn = 0;
      while (turn < (p.deterministic ? to.key_tile : 1)) turn = acquire_turn(p.runs.turns + to.run);
    }
    _Pragma("unroll 1") for (u32 group = 0; group < GROUPS; ++group) {
      shared.sum_ring.await(2 * n + group);
      if (leads) send_share(p, shared, to, group), await_stores<true>();
      __syncwarp(), shared.sum_ring.release(2 * n + group);
    }
    if (p.runs.turns && (p.deterministic || !to.follows)) {
      await_stores<false>(), __syncwarp();
      if (lane() < to.runs) release_turn(p.runs.turns + to.run + lane(), to.key_tile + 1);
    }
    __syncwarp();
  }
}
