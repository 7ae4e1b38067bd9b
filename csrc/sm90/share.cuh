// One warpgroup's share of a query tile. Each of its warps has one band.
#pragma once
#include "attention/band.cuh"
#include "sm90/queries.cuh"

template <class C>
struct Place {
  Storage<C>& shared;
  int group;

  DEVICE u32 first_row() const { return thread() % GROUP_THREADS / 32 * 16; }
  DEVICE int own_row() const { return ::first_row(); }
  DEVICE float& mean_score(int r) const { return shared.mean_scores[group * GROUP_ROWS + own_row() + 8 * r]; }
  DEVICE char* mask_room() const { return shared.mask_rows[thread() / 32 - 4]; }
};

template <class C>
struct Share : Band<C, GROUP_ROWS, Place<C>> {
  using Base = Band<C, GROUP_ROWS, Place<C>>;
  using Base::p, Base::work, Base::group, Base::first_query;

  DEVICE Share(const CallParams& p, Storage<C>& shared, const Work& work, int group)
      : Base{p, work, {shared, group}, group,
             work.occupies<C::groups>(group) ? work.first_query + group * GROUP_ROWS : -GROUP_ROWS} {}

  DEVICE Queries<C> prepare_queries(typename Storage<C>::Queries& tile) const {
    const Span span = work.sequence.queries;
    // Rows vote on how to round, so those outside the sequence must not depend on what lies there.
    if (span.length < first_query + GROUP_ROWS && span.start + span.length < p.problem.queries.total) {
      tile.template clear_from<C::groups>(span.length - first_query, group);
    }
    float scales[2];
    this->find_scales(scales, [&](const float* vector, int size) { return Queries<C>::times(tile, vector, size); });
    return {tile, scales, group};
  }
};
