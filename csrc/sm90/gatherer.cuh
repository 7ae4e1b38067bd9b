// Takes the loading thread's place when keys and values lie in a cache, whose pages are too small for the copy engine.
//
// The whole warpgroup works: two warps fetch the keys, and two the values. The first also finds the query tiles.
#pragma once
#include "cache/gather.cuh"
#include "cache/planner.cuh"
#include "sm90/loader.cuh"

template <class C>
struct Gatherer {
  using Shared = Storage<C>;
  static constexpr bool FP8 = C::cache_type == Dtype::e4m3;

  const ForwardParams& p;
  Shared& shared;
  const int warp = uniform(threadIdx.x / 32);
  u32 streamed = 0;
  CachePlanner<C> planner{p};

  DEVICE void run() {
    int job = p.schedule.first();
    for (u32 n = 0;; ++n) {
      Work& work = shared.work(n);
      if (warp == 0) planner.describe(job, work);
      sync_group<C::groups>(C::groups);
      if (work.groups == 0) {
        // Without the wait, a grid that has no jobs could end before the previous one.
        if (thread() == 0) Loader<C>{p, shared, n}.announce_end(), await_previous_grid();
        return;
      }
      planner.template check_pages<GROUP_THREADS>(work);
      sync_group<C::groups>(C::groups);
      if (thread() == 0) Loader<C>{p, shared, n}.load_queries(work), job = p.schedule.after(job);
      job = uniform(job);  // the largest is the first thread's
      if (warp < 2) stream(work, shared.key_tiles, shared.key_ring, p.cache.k, p.problem.head_dim);
      else stream(work, shared.value_tiles, shared.value_ring, p.cache.v, p.problem.value_dim);
    }
  }

 private:
  template <class Tile>
  DEVICE void stream(const Work& work, Tile (&tiles)[C::stages], Ring<C::stages>& ring, const Rows& cache, int dim) {
    constexpr int PARTS = C::keys / 64;  // of 32 rows, that a warp fetches
    auto first_row = [&](int part) { return 32 * (warp % 2 * PARTS + part); };
    auto look_up = [&](int tile, Slot(&slots)[PARTS]) {
      UNROLL for (int part = 0; part < PARTS; ++part) {
        const Span keys = work.sequence.keys;
        const u32 key = tile * C::keys + first_row(part) + lane();
        slots[part] = p.cache.slot(work.cache_row, keys.start + key, key < keys.length);
      }
    };
    Slot slots[PARTS];
    look_up(work.last_tile, slots);
    _Pragma("unroll 1") for (int tile = work.last_tile; tile >= work.first_tile; --tile, ++streamed) {
      auto copy = [&](int part) { return gather<32>(tiles[streamed % C::stages], first_row(part)); };
      ring.await_room(streamed);
      UNROLL for (int part = 0; part < PARTS; ++part) {
        const char* row = p.cache.address(cache, work.kv_head, slots[part]);
        copy(part).template start<FP8 ? 8 : 16>(row, dim * bytes_of(C::cache_type));
      }
      look_up(tile - 1, slots);
      commit_copies(), await_copies<0>();
      UNROLL for (int part = 0; FP8 && part < PARTS; ++part) copy(part).template widen<C::dtype>();
      fence_async_proxy(), __syncwarp(), ring.hand_over(streamed);
    }
  }
};
