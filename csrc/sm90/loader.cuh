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
    shared.work(n).groups = 0;
    announce_end();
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

  // Of a Work that has no groups.
  DEVICE void announce_end() {
    shared.query_ring.await_room(n);
    shared.query_ring.announce(n, 0);
  }

 private:
  DEVICE void load(const Cuts::Range& range) {
    const Planner<C> planner{p};
    Work& work = shared.work(n);
    if (!planner.describe(range.job, work)) return;
    work.piece = range.piece;
    if (Shared::CUTS && range.piece.joins != 0) {
      const u32 first = work.first_tile, count = max(work.last_tile + 1 - work.first_tile, 0);
      work.first_tile = first + count * range.from / p.cuts.parts;
      work.last_tile = first + count * range.to / p.cuts.parts - 1;
    }
    Visit visit = planner.next_visit(work, work.last_tile);
    work.last_tile = visit.tile;
    load_owed_values();
    load_queries(work);
    if (C::quantized_keys || Shared::FP8_VALUES) await_previous_grid();
    const Source<C> source(p, work);
    _Pragma("unroll 1") for (const int first_tile = work.first_tile; visit.tile >= first_tile;) {
      const Visit next = planner.next_visit(work, visit.tile - 1);
      load_keys(source, visit, next);
      if (next.tile >= first_tile) load_values(source, visit.tile);
      else owed_tile = visit.tile;
      visit = next;
    }
    ++n;
  }

  DEVICE void load_keys(const Source<C>& source, Visit visit, Visit next) {
    const u32 key = visit.tile * C::keys;
    const KeyNote note{source.scale(key), next.tile, visit.patches, next.patches};
    shared.key_ring.await_room(streamed);
    if (C::quantized_keys || Shared::MASK) shared.key_note(streamed) = note;
    Barrier& loaded = shared.key_ring.announce(streamed, Shared::Keys::LOADED_BYTES);
    shared.keys(streamed).load(p.k, loaded, source.batch, source.head, source.key_row(key));
  }

  DEVICE void load_values(const Source<C>& source, int tile) {
    const auto [row, column] = source.value_corner(tile * C::keys);
    shared.value_ring.await_room(streamed);
    Barrier& loaded = shared.value_ring.announce(streamed, Shared::Values::LOADED_BYTES);
    shared.values(streamed++).load(p.v, loaded, source.batch, source.head, row, column);
  }

  DEVICE void load_owed_values() {
    if (owed_tile >= 0) load_values(Source<C>(p, shared.work(n - 1)), owed_tile);
    owed_tile = -1;
  }
};
