// The backward's traffic: one thread takes jobs and loads their operands, and two warps add dQ to its sums in memory.
#pragma once
#include "sm90/backward/storage.cuh"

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
      do number = atomicAdd(p.schedule.taken, 1);
      while ((job.exists = number < p.schedule.jobs) && !describe(number, job));
      if (!job.exists) return void(shared.job_ring.announce(n, 0));
      const KeyTiles tiles = job.reversed.key_tiles<QUERIES>(job.key_tile * KEYS, (job.key_tile + 1) * KEYS);
      // All key tiles start from the last queries, and so meet each query tile in the same order.
      int tile = next_tile(job, tiles.end - 1, tiles.begin);
      job.has_queries = tile >= tiles.begin;
      shared.job_ring.announce(n, 0);
      const bool follows = p.runs.turns && has_previous_job(job);
      _Pragma("unroll 1") for (bool is_first = true; tile >= tiles.begin; is_first = false) {
        const int next = next_tile(job, tile - 1, tiles.begin);
        load_queries(job, tile, next < tiles.begin, follows);
        if (is_first) load_keys(job);
        tile = next;
      }
    }
  }

 private:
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
      job.sequence = p.problem.keys.sequence_of<KEYS>(slot), job.batch = 0, job.head = number / key_slots();
      job.key_tile = slot - p.problem.keys.first_slot<KEYS>(job.sequence);
    } else {
      const auto [head, rank] = p.schedule.sections.place(number);
      job.sequence = job.batch = head / p.problem.heads, job.head = head % p.problem.heads, job.key_tile = rank;
    }
    job.kv_head = u32(job.head) / (u32(p.problem.heads) / p.problem.kv_heads);
    job.reversed = p.problem.sequence<Config::packed>(job.sequence).reversed();
    if (job.key_tile * KEYS >= job.reversed.queries.length) return job.key_tile * KEYS < job.reversed.queries.rows;
    if constexpr (FP8) {
      const u32 blocks = Config::packed ? key_slots() - 2 : ceil_div(p.problem.keys.total, KEYS);
      job.key_scale = p.keys.scale[(i64(job.batch) * p.problem.kv_heads + job.kv_head) * blocks + block(job)];
    }
    if constexpr (Config::alibi) job.slope = p.terms.slopes.at(job.sequence, job.head);
    if constexpr (MASK) job.mask = p.mask.plane(job.sequence, job.head);
    return true;
  }

  // If cu_seqlens_k falls somewhere, the key tile before this one may have no job, and must not be waited for.
  DEVICE bool has_previous_job(const Job& job) const {
    return !Config::packed || p.problem.keys.sequence_of<KEYS>(block(job) - 1) == job.sequence;
  }

  DEVICE u32 patch(const Job& job, int tile) const {
    return MASK ? p.mask.patch(job.mask, tile * QUERIES, job.key_tile * KEYS) : 0;
  }

  // The first query tile from `tile` down that the mask does not hide. To keep the turns simple, a deterministic call
  // skips none.
  DEVICE int next_tile(const Job& job, int tile, int first) const {
    _Pragma("unroll 1") while (MASK && !p.runs.turns && tile >= first && !(patch(job, tile) & SEEN)) --tile;
    return tile;
  }

  DEVICE void load_queries(const Job& job, int tile, bool is_last, bool follows) {
    const Span span = job.reversed.keys;
    const u32 stage = streamed % Config::stages, first = tile * QUERIES;
    const i64 run = p.runs.first(p.problem, job.sequence, job.head) + tile * RUNS;
    const int runs = min(RUNS, ceil_div(span.length - first, RUN_ROWS));
    const bool waits = follows && job.reversed.reversed().first_key(first) < job.key_tile * KEYS;
    const u32 flags = patch(job, tile);
    shared.query_ring.await_room(streamed);
    const Destination destination{job.slice * p.runs.count + run, runs, job.key_tile, waits * job.key_tile};
    shared.visits[stage] = {destination, tile, flags, is_last};
    const int bytes = 2 * Operands<QUERIES>::LOADED_BYTES + runs * sizeof(Facts);
    Barrier& loaded = shared.query_ring.announce(streamed++, bytes);
    const int plane = job.batch * p.problem.heads + job.head, code_row = (run - plane * p.runs.slots) * RUN_ROWS;
    load(shared.queries[stage], p.q, p.query_codes, loaded, job, job.head, span.start + first, code_row);
    load(shared.gradients[stage], p.grad_out, p.gradient_codes, loaded, job, job.head, span.start + first, code_row);
    load_bytes(shared.facts[stage], p.runs.facts + run, runs * sizeof(Facts), loaded);
  }

  DEVICE void load_keys(const Job& job) {
    const int row = job.reversed.queries.start + job.key_tile * KEYS, code_row = block(job) * KEYS;
    shared.key_ring.await_room(loaded_keys);
    Barrier& loaded = shared.key_ring.announce(loaded_keys++, shared.keys.LOADED_BYTES + shared.values.LOADED_BYTES);
    load(shared.keys, p.k, p.key_codes, loaded, job, job.kv_head, row, code_row);
    shared.values.load(p.v, loaded, job.batch, job.kv_head, FP8 ? code_row : row);
  }

  template <class Both>
  static DEVICE void load(Both& operands, const TensorMap& map, const TensorMap& codes, Barrier& loaded, const Job& job,
                          int head, int row, int code_row) {
    operands.tile.load(map, loaded, job.batch, head, row, FP8 ? job.slice * SLICE : 0);
    if constexpr (FP8) operands.codes.load(codes, loaded, job.batch, head, code_row);
  }
};

// For a whole warp, which takes every other tile from `n` on: waiting for a turn and passing it on take longer than
// computing a tile does.
DEVICE void add_sums(const BackwardParams& p, Storage& shared, u32 n) {
  const bool leads = lane() == 0;
  for (;; n += 2) {
    shared.sum_ring.await(n);
    const Destination to = shared.destination;
    if (leads && to.runs > 0) {
      while (to.awaited > 0 && load_acquire(p.runs.turns + to.run) < to.awaited) {}
      add_floats(p.runs.sums + to.run, shared.sums, to.runs * sizeof(RunSums));
      await_stores<true>();
    }
    __syncwarp(), shared.sum_ring.release(n);
    if (to.runs == 0) return await_stores<false>();
    if (leads && p.runs.turns) await_stores<false>(), raise_release(p.runs.turns + to.run, to.key_tile + 1);
    __syncwarp();
  }
}
