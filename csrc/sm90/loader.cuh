// The loading thread: it takes query tiles from the schedule and streams their operands into shared memory.
#pragma once
#include "ptx/grid.cuh"
#include "sm90/storage.cuh"

template <class C>
struct Loader {
  using Shared = Storage<C>;
  static constexpr int TILE_QUERIES = C::groups * GROUP_ROWS;

  const ForwardParams& p;
  Shared& shared;
  u32 n = 0, streamed = 0;  // query tiles and key tiles so far

  DEVICE void run() {
    for (int job = p.schedule.first(); job < p.schedule.jobs; job = p.schedule.after(job)) {
      const QueryTile tile = C::packed ? p.schedule.template packed_tile<TILE_QUERIES>(p.problem, job)
                                       : p.schedule.dense_tile(p.problem, job);
      Work& work = shared.work(n);
      if (!describe(tile, work)) continue;
      Visit visit = next_visit(work, work.last_tile);
      work.last_tile = visit.tile;
      load_queries(work);
      if (C::quantized_keys || Shared::FP8_VALUES) await_previous_grid();
      load_keys_and_values(work, visit);
      ++n;
    }
    shared.query_ring.await_room(n);
    shared.work(n).groups = 0;
    shared.query_ring.announce(n, 0);
  }

 private:
  struct Visit {
    int tile;
    u32 patches;
  };

  // Returns whether the tile has any queries.
  DEVICE bool describe(QueryTile tile, Work& work) const {
    const Sequence sequence = p.problem.template sequence<C::packed>(tile.sequence);
    const int end_query = (ceil_div(sequence.queries.rows, GROUP_ROWS) - tile.rank * C::groups) * GROUP_ROWS;
    if (C::packed && end_query <= 0) return false;
    const KeyTiles tiles = sequence.key_tiles<C::keys>(end_query - TILE_QUERIES, end_query);
    const int kv_head = u32(tile.head) / (u32(p.problem.heads) / p.problem.kv_heads);
    work.sequence = sequence, work.index = tile.sequence, work.batch = C::packed ? 0 : tile.sequence;
    work.head = tile.head, work.kv_head = kv_head;
    work.first_query = end_query - TILE_QUERIES, work.groups = tile.groups;
    work.first_tile = tiles.begin, work.last_tile = tiles.end - 1;
    if (tiles.end == 0) return true;
    if constexpr (C::query_type == Dtype::e4m3) {
      const i64 at = i64(tile.sequence) * p.problem.kv_heads + kv_head;
      work.scale = p.problem.scale * (p.q_descale ? p.q_descale[at] : 1) * (p.k_descale ? p.k_descale[at] : 1);
    }
    if constexpr (C::alibi) work.slope = p.terms.slope(tile.sequence, tile.head);
    if constexpr (Shared::MASK) work.mask = p.mask.plane(tile.sequence, tile.head);
    return true;
  }

  // The first key tile from `tile` down of which the mask leaves some query anything.
  DEVICE Visit next_visit(const Work& work, int tile) const {
    if constexpr (Shared::MASK) {
      _Pragma("unroll 1") for (; tile >= work.first_tile; --tile) {
        u32 patches = 0;
        UNROLL for (int group = 0; group < C::groups; ++group) {
          const int query = max(work.first_query + group * GROUP_ROWS, 0);
          patches |= p.mask.patch(work.mask, query, tile * C::keys) << 8 * group;
        }
        if (patches & SEEN * 0x010101) return {tile, patches};
      }
    }
    return {tile, 0};
  }

  DEVICE void load_queries(const Work& work) {
    shared.query_ring.await_room(n);
    Barrier& loaded = shared.query_ring.announce(n, C::groups * Shared::Queries::LOADED_BYTES);
    const int first_row = work.sequence.queries.start + work.first_query;
    UNROLL for (int group = 0; group < C::groups; ++group) {
      shared.queries(n, group).load(p.q, loaded, work.batch, work.head, first_row + group * GROUP_ROWS);
    }
  }

  DEVICE void load_keys_and_values(const Work& work, Visit visit) {
    const int batch = work.batch, head = work.kv_head, first_tile = work.first_tile;
    const u32 start = C::packed ? work.sequence.keys.start : 0, total = p.problem.keys.total;
    const u32 first_block = C::packed ? start / KEY_BLOCK + work.index : 0;
    const u32 blocks = C::packed ? total / KEY_BLOCK + p.problem.keys.sequences : ceil_div(total, KEY_BLOCK);
    const float* scales = p.keys.scale + (i64(batch) * p.problem.kv_heads + head) * blocks;
    _Pragma("unroll 1") for (; visit.tile >= first_tile; ++streamed) {
      const u32 key = visit.tile * C::keys, block = first_block + key / KEY_BLOCK, patches = visit.patches;
      [[maybe_unused]] const float scale = C::quantized_keys ? scales[block] : 1;
      visit = next_visit(work, visit.tile - 1);

      shared.key_ring.await_room(streamed);
      if (C::quantized_keys || Shared::MASK) shared.key_note(streamed) = {scale, visit.tile, patches};
      Barrier& keys_loaded = shared.key_ring.announce(streamed, Shared::Keys::LOADED_BYTES);
      shared.keys(streamed).load(p.k, keys_loaded, batch, head, (C::quantized_keys ? first_block * KEY_BLOCK : start) + key);

      shared.value_ring.await_room(streamed);
      Barrier& values_loaded = shared.value_ring.announce(streamed, Shared::Values::LOADED_BYTES);
      const int row = Shared::FP8_VALUES ? block * stored_width(C::value_dim) : start + key;
      shared.values(streamed).load(p.v, values_loaded, batch, head, row, Shared::FP8_VALUES ? key % KEY_BLOCK : 0);
    }
  }
};
