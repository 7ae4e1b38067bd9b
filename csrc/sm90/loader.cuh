// The loading thread: it takes query tiles from the schedule and streams their operands into shared memory.
#pragma once
#include "ptx/grid.cuh"
#include "sm90/storage.cuh"

template <class C>
struct Loader {
  using Shared = Storage<C>;
  static constexpr int TILE_QUERIES = C::groups * GROUP_ROWS;
  static constexpr bool ADDITIVE = C::mask_type != Dtype::boolean;

  const ForwardParams& p;
  Shared& shared;
  u32 n = 0, streamed = 0;  // query tiles and key tiles so far
  int owed_tile = -1;       // the previous query tile's last key tile, if its values are still to be loaded

  // The longest wait is that for room for values. The next query tile is worked out during the last such wait.
  DEVICE void run() {
    for (int job = p.schedule.first(); job < p.schedule.jobs; job = p.schedule.after(job)) {
      if constexpr (Shared::CUTS) {
        _Pragma("unroll 1") for (int ends_tile = job < p.cuts.first_job; ends_tile < 2; ++ends_tile) {
          const Cuts::Range range = p.cuts.range(job, ends_tile);
          if (range.from < range.to) load(range);
        }
      } else {
        load({job});
      }
    }
    load_owed_values();
    announce_end();
  }

  // Returns whether the tile has any queries.
  DEVICE bool describe(QueryTile tile, const Sequence& sequence, Work& work) const {
    const int most = C::packed ? C::groups : p.schedule.groups;
    const int end_group = ceil_div(sequence.queries.rows, GROUP_ROWS) - tile.rank * most;
    if (C::packed && end_group <= 0) return false;
    const int groups = min(most, end_group), end_query = end_group * GROUP_ROWS;
    const KeyTiles tiles = sequence.key_tiles<C::keys>(end_query - groups * GROUP_ROWS, end_query);
    const int kv_head = u32(tile.head) / (u32(p.problem.heads) / p.problem.kv_heads);
    work.sequence = sequence, work.index = tile.sequence, work.batch = C::packed ? 0 : tile.sequence;
    work.head = tile.head, work.kv_head = kv_head;
    work.first_query = end_query - TILE_QUERIES, work.groups = groups;
    work.first_tile = tiles.begin, work.last_tile = tiles.end - 1;
    if (tiles.end == 0) return true;
    if constexpr (Shared::DESCALES) {
      work.scale = p.problem.scale * p.terms.q_descale.at(tile.sequence, kv_head);
      work.scale *= p.terms.k_descale.at(tile.sequence, kv_head);
    }
    if constexpr (C::alibi) work.slope = p.terms.slopes.at(tile.sequence, tile.head);
    if constexpr (Shared::MASK) {
      work.mask = p.mask.plane(tile.sequence, tile.head);
      const KeyTiles columns = sequence.key_tiles<MASK_KEYS>(end_query - groups * GROUP_ROWS, end_query);
      _Pragma("unroll 1") for (int group = 0; ADDITIVE && group < C::groups; ++group) {
        const int begin = columns.whole_begin, end = begin + columns.whole;
        work.needed[group] = p.mask.is_anchored(work.mask, query_of(work, group), begin, end) ? SHALLOW : SEEN;
      }
    }
    return true;
  }

  DEVICE void load_queries(const Work& work) {
    shared.query_ring.await_room(n);
    Barrier& loaded = shared.query_ring.announce(n, work.groups * Shared::Queries::LOADED_BYTES);
    const int first_row = work.sequence.queries.start + work.first_query;
    UNROLL for (int group = 0; group < C::groups; ++group) {
      if (!work.template occupies<C::groups>(group)) continue;
      shared.queries(n, group).load(p.q, loaded, work.batch, work.head, first_row + group * GROUP_ROWS);
    }
  }

  DEVICE void announce_end() {
    shared.query_ring.await_room(n);
    shared.work(n).groups = 0;
    shared.query_ring.announce(n, 0);
  }

 private:
  struct Visit {
    int tile;
    u32 patches;
  };

  // Where a query tile's keys lie, as given and in the quantized forms.
  struct Source {
    int batch, head;
    u32 start, first_block;
    const float* scales;

    DEVICE Source(const ForwardParams& p, const Work& work) : batch(work.batch), head(work.kv_head) {
      const u32 total = p.problem.keys.total;
      const u32 blocks = C::packed ? total / KEY_BLOCK + p.problem.keys.sequences : ceil_div(total, KEY_BLOCK);
      start = C::packed ? work.sequence.keys.start : 0, first_block = C::packed ? start / KEY_BLOCK + work.index : 0;
      scales = p.keys.scale + (i64(batch) * p.problem.kv_heads + head) * blocks + first_block;
    }
  };

  DEVICE void load(const Cuts::Range& range) {
    const QueryTile tile = C::packed ? p.schedule.template packed_tile<TILE_QUERIES>(p.problem, range.job)
                                     : p.schedule.dense_tile(p.problem, range.job);
    Work& work = shared.work(n);
    if (!describe(tile, p.problem.template sequence<C::packed>(tile.sequence), work)) return;
    work.piece = range.piece;
    if (Shared::CUTS && range.piece.joins != 0) {
      const u32 first = work.first_tile, count = max(work.last_tile + 1 - work.first_tile, 0);
      work.first_tile = first + count * range.from / p.cuts.parts;
      work.last_tile = first + count * range.to / p.cuts.parts - 1;
    }
    Visit visit = next_visit(work, work.last_tile);
    work.last_tile = visit.tile;
    load_owed_values();
    load_queries(work);
    if (C::quantized_keys || Shared::FP8_VALUES) await_previous_grid();
    const Source source(p, work);
    _Pragma("unroll 1") for (const int first_tile = work.first_tile; visit.tile >= first_tile;) {
      const Visit next = next_visit(work, visit.tile - 1);
      load_keys(source, visit, next);
      if (next.tile >= first_tile) load_values(source, visit.tile);
      else owed_tile = visit.tile;
      visit = next;
    }
    ++n;
  }

  static DEVICE int query_of(const Work& work, int group) { return max(work.first_query + group * GROUP_ROWS, 0); }
  static DEVICE u32 needed(const Work& work, int group) { return ADDITIVE ? work.needed[group] : SEEN; }

  // The first key tile from `tile` down of which the mask leaves some query anything.
  DEVICE Visit next_visit(const Work& work, int tile) const {
    if constexpr (Shared::MASK) {
      constexpr int TILES_A_PATCH = MASK_KEYS / C::keys;
      _Pragma("unroll 1") while (tile >= work.first_tile) {
        const int column = p.mask.column(tile * C::keys), first_column = column / PATCHES_A_WORD * PATCHES_A_WORD;
        u64 words[C::groups], any = 0;
        UNROLL for (int group = 0; group < C::groups; ++group) {
          words[group] = p.mask.patch_word(work.mask, query_of(work, group), first_column);
          any |= words[group] & in_every_byte(needed(work, group));
        }
        // The last one, up to `column`, that is needed; or -1.
        const int found = 63 - __clzll(any & ~0ull >> 8 * (first_column + 7 - column)) >> 3;
        if (first_column + found < column) tile = (first_column + found + 1) * TILES_A_PATCH - 1;
        if (found >= 0 && tile >= work.first_tile) {
          u32 patches = 0;
          UNROLL for (int group = 0; group < C::groups; ++group) {
            const u32 patch = u8(words[group] >> 8 * found);
            if (patch & needed(work, group)) patches |= patch << 8 * group;
          }
          return {tile, patches};
        }
      }
    }
    return {tile, 0};
  }

  DEVICE void load_keys(const Source& source, Visit visit, Visit next) {
    const u32 key = visit.tile * C::keys;
    const KeyNote note{C::quantized_keys ? source.scales[key / KEY_BLOCK] : 1, next.tile, visit.patches, next.patches};
    shared.key_ring.await_room(streamed);
    if (C::quantized_keys || Shared::MASK) shared.key_note(streamed) = note;
    Barrier& loaded = shared.key_ring.announce(streamed, Shared::Keys::LOADED_BYTES);
    const int first_row = C::quantized_keys ? source.first_block * KEY_BLOCK : source.start;
    shared.keys(streamed).load(p.k, loaded, source.batch, source.head, first_row + key);
  }

  DEVICE void load_values(const Source& source, int tile) {
    const u32 key = tile * C::keys, block = source.first_block + key / KEY_BLOCK;
    const int row = Shared::FP8_VALUES ? block * stored_width(C::value_dim) : source.start + key;
    const int column = Shared::FP8_VALUES ? key % KEY_BLOCK : 0;
    shared.value_ring.await_room(streamed);
    Barrier& loaded = shared.value_ring.announce(streamed, Shared::Values::LOADED_BYTES);
    shared.values(streamed++).load(p.v, loaded, source.batch, source.head, row, column);
  }

  DEVICE void load_owed_values() {
    if (owed_tile >= 0) load_values(Source(p, shared.work(n - 1)), owed_tile);
    owed_tile = -1;
  }
};
