// Finds the query tiles of a call on a KV cache, for a block whose jobs come in ascending order.
#pragma once
#include "attention/locate.cuh"
#include "attention/work.cuh"

template <class C>
struct CachePlanner {
  const CallParams& p;
  int sequence_in_hand = 0, its_first_job = 0;  // of a packed call

  // For the block's first warp. Packed sequences that are short are left to the decoding kernel.
  DEVICE void describe(int job, Work& work) {
    auto ranks = [&](int index) {
      const int queries = p.problem.queries.whole(index).length;
      return queries >= p.cache.long_queries ? ceil_div(queries, Planner<C>::TILE_QUERIES) : 0;
    };
    Location found{0, job};
    if constexpr (C::packed) {
      auto jobs = [&](int index) { return i64(ranks(index)) * p.problem.heads; };
      found = walk_to({sequence_in_hand, job - its_first_job}, p.problem.queries.sequences, jobs);
      sequence_in_hand = found.sequence, its_first_job = job - found.offset;
    }
    if (thread() > 0) return;
    work.groups = 0;
    if (C::packed ? found.sequence == p.problem.queries.sequences : job >= p.schedule.jobs) return;
    QueryTile tile = C::packed ? QueryTile{found.sequence} : p.schedule.dense_tile(p.problem, job);
    const CachedSequence sequence = p.cache.sequence(p.problem, tile.sequence);
    if constexpr (C::packed) {
      tile = p.schedule.tile_within(p.problem, tile.sequence, ranks(tile.sequence), sequence.keys.length, found.offset);
    }
    Planner<C>{p}.describe(tile, sequence, work);
    work.cache_row = sequence.row, work.first_used = sequence.first_used();
    work.gain = sequence.faulty ? not_a_number() : p.terms.v_descale.at(tile.sequence, work.kv_head);
  }

  // A bad page spoils the whole sequence, also the queries that do not see it. For the first THREADS of the block.
  template <int THREADS>
  DEVICE void check_pages(Work& work) const {
    const Span keys = work.sequence.keys;
    if (p.cache.has_bad_page<THREADS, 4>(work.cache_row, work.first_used, keys.start + keys.length, thread())) {
      work.gain = not_a_number();
    }
  }
};
