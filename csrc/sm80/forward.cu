// The forward pass on cards other than Hopper, in every precision.
//
// A block takes one tile of queries, and each of its warps computes C::bands bands of 16. Key tiles are visited last
// first, as on Hopper. With one stage, a tile's values load while its scores are computed, and the next keys while the
// values are added. With two, both load a whole tile ahead, which needs only one barrier.
#include "cache/planner.cuh"
#include "ptx/barrier.cuh"
#include "sm80/accumulator.cuh"
#include "sm80/queries.cuh"

// One warp's way through a query tile.
template <class C>
struct Attention {
  using Shared = Storage<C>;
  using Sums = Accumulator<C>;
  static constexpr int ROWS = Shared::WARP_ROWS;
  // Weights for fp16 sums may need the scales of a single stage's values. Others let those arrive after the softmax.
  static constexpr bool VALUES_EARLY = C::fp16_sums;

  const ForwardParams& p;
  Shared& shared;
  const Work& work = shared.work;
  const Loader<C> loader{p, shared};
  const Planner<C> planner{p};
  const int warp = uniform(threadIdx.x / 32);
  Queries<C> queries{shared};
  typename Sums::RowSoftmax softmax[C::bands];
  Sums sums;

  DEVICE void run() {
    Visit visit = planner.next_visit(work, work.last_tile);
    start_ahead(visit, 0);
    shared.key_tiles[warp] = key_tiles_of<C>(p, work, first_query(), ROWS);
    __syncwarp();
    if (shared.key_tiles[warp].end > 0) {
      UNROLL for (int b = 0; b < C::bands; ++b) queries.prepare(p.q, band(b), b);
    }
    fetch_bias(visit);
    sums = {};

    _Pragma("unroll 1") for (int stage = 0; visit.tile >= work.first_tile; stage ^= C::stages - 1) {
      const Visit next = planner.next_visit(work, visit.tile - 1);
      await_copies(), loader.finish_keys(stage);
      if constexpr (C::stages == 2) loader.finish_values(stage);
      sync();
      if constexpr (C::stages == 2) start_ahead(next, stage ^ 1);
      else loader.start_values(visit.tile, stage);
      if (band(0).sees(visit.tile, visit.patches)) attend(visit, next, stage);
      else await_values(next), fetch_bias(next);
      visit = next;
    }

    UNROLL for (int b = 0; b < C::bands && first_query() >= 0; ++b) {
      WeightSums weights = sums.weight_sums(b, softmax[b]);
      normalize(band(b), softmax[b], weights, sums.sum[b]);
      store_rows(band(b), sums.sum[b]);
    }
  }

 private:
  DEVICE void attend(Visit visit, Visit next, int stage) {
    const float key_scale = loader.key_scale(visit.tile);
    typename Queries<C>::Scores scores[C::bands];
    typename Sums::Weights weights[C::bands];
    queries.multiply(scores, shared.keys[stage]);
    if constexpr (VALUES_EARLY) await_values(next);
    UNROLL for (int b = 0; b < C::bands; ++b) {
      const auto own = band(b);
      float factor[2] = {scale_of<C>(p, work), scale_of<C>(p, work)};
      UNROLL for (int r = 0; C::quantized_keys && r < 2; ++r) factor[r] = own.place.notes().scales[r] * key_scale;
      auto rescale = [&](const float(&decay)[2]) { sums.rescale(b, decay); };
      auto round = [&](auto& tile, auto& rounded) { Sums::round(tile, shared.value_scales[stage], rounded); };
      const auto mask = own.tile_mask(visit.tile, visit.patches);
      own.template weigh<false, false>(scores[b], factor, mask, softmax[b], rescale, [] {}, round, weights[b]);
    }
    if constexpr (!VALUES_EARLY) await_values(next);
    fetch_bias(next);
    sums.add(weights, shared.values[stage]);
  }

  // Once every warp has come here, the room of a single stage's keys is free too.
  DEVICE void await_values(Visit next) const {
    if constexpr (C::stages == 1) await_copies(), loader.finish_values(0), sync(), start_ahead(next, 0);
  }

  DEVICE void start_ahead(Visit visit, int stage) const {
    if (visit.tile < work.first_tile) return;
    loader.start_keys(visit.tile, stage);
    if constexpr (C::stages == 2) loader.start_values(visit.tile, stage);
  }

  DEVICE void fetch_bias(Visit visit) const {
    UNROLL for (int b = 0; b < C::bands; ++b) band(b).fetch_bias(visit.tile, visit.patches);
  }

  // A warp that skips a tile meets the others at a different place in the code. Meeting at one place spills.
  static DEVICE void sync() { sync_from_anywhere<Shared::THREADS>(1); }

  DEVICE int first_query() const { return work.first_query + warp * ROWS; }  // negative if the warp has none
  DEVICE Band<C, ROWS, Place<C>> band(int b) const {
    return {p, work, {shared, b}, warp * ROWS / GROUP_ROWS, first_query(), shared.key_tiles[warp]};
  }
};

// For the whole block. Returns whether the job has any queries.
template <class C>
DEVICE bool plan(const ForwardParams& p, Storage<C>& shared, CachePlanner<C>& planner, int job) {
  Work& work = shared.work;
  if constexpr (Storage<C>::CACHE) {
    if (threadIdx.x < 32) planner.describe(job, work);
    __syncthreads();
    if (work.groups > 0) planner.template check_pages<Storage<C>::THREADS>(work);
  } else if (threadIdx.x == 0) {
    if (Planner<C>{p}.describe(job, work)) Loader<C>{p, shared}.find_sources();
    else work.groups = 0;
  }
  __syncthreads();
  return work.groups > 0;
}

extern "C" __global__ void __launch_bounds__(Storage<Config>::THREADS, Config::blocks)
NAMED(attn_forward)(const __grid_constant__ ForwardParams p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Storage<Config>) <= Config::shared_bytes);
  auto& shared = *reinterpret_cast<Storage<Config>*>(memory);
  CachePlanner<Config> planner{p};
  for (int job = blockIdx.x; plan(p, shared, planner, job); job += gridDim.x) {
    Attention<Config>{p, shared}.run();
    // Only the device knows how many of a packed call's sequences on a cache are long enough for this kernel.
    if (!(shared.CACHE && Config::packed)) break;
    __syncthreads();
  }
}
