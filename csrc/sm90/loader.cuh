// The loading thread: it takes query tiles from the schedule and streams their operands into shared memory.
#pragma once
#include "ptx/grid.cuh"
#include "sm90/storage.cuh"

template <class C>
struct Loader {
  using Shared = Storage<C>;

  const ForwardParams& p;
  Shared& shared;
  u32 n = 0, streamed = 0;  // query tiles and key tiles so far

  DEVICE void run() {
    for (int job = p.schedule.first(); job < p.schedule.jobs; job = p.schedule.after(job), ++n) {
      const Work work = work_of(p.schedule.tile(job));
      load_queries(work);
      if (Shared::INT8_SCORES) await_previous_grid();
      _Pragma("unroll 1") for (int tile = work.key_tiles - 1; tile >= 0; --tile, ++streamed) load_keys(work, tile);
    }
    shared.query_ring.await_room(n);
    shared.work(n).key_tiles = -1;
    shared.query_ring.announce(n, 0);
  }

 private:
  DEVICE Work work_of(QueryTile tile) const {
    const u32 heads = p.problem.heads, kv_heads = p.problem.kv_heads;
    const int batch = tile.batch_head / heads, head = tile.batch_head % heads, kv_head = head / (heads / kv_heads);
    const int end_query = (ceil_div(p.problem.q_len, GROUP_ROWS) - tile.rank * C::groups) * GROUP_ROWS;
    const int key_tiles = p.problem.template key_tiles<KEY_BLOCK>(end_query - GROUP_ROWS, GROUP_ROWS).end;
    const int kv_batch_head = batch * kv_heads + kv_head, first_query = end_query - C::groups * GROUP_ROWS;
    return {batch, head, kv_head, kv_batch_head, first_query, tile.groups, key_tiles};
  }

  DEVICE void load_queries(const Work& work) {
    shared.query_ring.await_room(n);
    shared.work(n) = work;
    Barrier& loaded = shared.query_ring.announce(n, C::groups * Shared::Queries::LOADED_BYTES);
    UNROLL for (int group = 0; group < C::groups; ++group) {
      shared.queries(n, group).load(p.q, loaded, work.batch, work.head, work.first_query + group * GROUP_ROWS);
    }
  }

  DEVICE void load_keys(const Work& work, int tile) {
    const i64 block = i64(work.kv_batch_head) * ceil_div(p.problem.k_len, KEY_BLOCK) + tile;
    const float scale = Shared::INT8_SCORES ? p.keys.scale[block] : 1;
    shared.key_ring.await_room(streamed);
    if constexpr (Shared::INT8_SCORES) shared.key_scale(streamed) = scale;
    Barrier& keys_loaded = shared.key_ring.announce(streamed, Shared::Keys::LOADED_BYTES);
    shared.keys(streamed).load(p.k, keys_loaded, work.batch, work.kv_head, tile * KEY_BLOCK);

    shared.value_ring.await_room(streamed);
    Barrier& values_loaded = shared.value_ring.announce(streamed, Shared::Values::LOADED_BYTES);
    shared.values(streamed).load(p.v, values_loaded, work.batch, work.kv_head, tile * Shared::VALUE_ROWS);
  }
};
