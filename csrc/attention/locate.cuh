// Finds a place in a call's work, where the amount that each sequence has is known only on the device. cost(s) is the
// work of sequence s. All of this is for a whole warp.
#pragma once
#include "ptx/warp.cuh"

struct Location {
  int sequence;  // the number of sequences, if the place lies past all the work
  i64 offset;    // from the start of that sequence's work
};

// The lanes' amounts of work, laid end to end.
struct LaneSums {
  i64 own, so_far;

  DEVICE explicit LaneSums(i64 own) : own(own), so_far(own) {
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const i64 earlier = __shfl_up_sync(WHOLE_WARP, so_far, step);
      if (lane() >= step) so_far += earlier;
    }
  }
  DEVICE i64 total() const { return __shfl_sync(WHOLE_WARP, so_far, 31); }
  DEVICE i64 before(int lane) const { return __shfl_sync(WHOLE_WARP, so_far - own, lane); }
  DEVICE int owner(i64 offset) const { return __ffs(__ballot_sync(WHOLE_WARP, so_far > offset)) - 1; }  // or -1
};

// choose(total) is the place that is wanted. Each lane adds up a stretch of the sequences, and the search goes on in
// the stretch that has the place.
template <class Cost, class Choose>
DEVICE Location locate(int sequences, Cost cost, Choose choose) {
  Location found{0, -1};
  int count = sequences;
  _Pragma("unroll 1") do {
    const int stretch = ceil_div(count, 32), end = min((lane() + 1) * stretch, count);
    i64 own = 0;
    _Pragma("unroll 1") for (int i = lane() * stretch; i < end; ++i) own += cost(found.sequence + i);
    const LaneSums sums(own);
    if (found.offset < 0) found.offset = choose(sums.total());
    const int owner = sums.owner(found.offset);
    if (owner < 0) return {sequences, 0};
    found.sequence += owner * stretch, found.offset -= sums.before(owner);
    count = min(stretch, count - owner * stretch);
  } while (count > 1);
  return found;
}

// The same place, counted from the sequence that it lies in. For one that is not far ahead.
template <class Cost>
DEVICE Location walk_to(Location place, int sequences, Cost cost) {
  _Pragma("unroll 1") for (; place.sequence < sequences; place.sequence += 32) {
    const LaneSums sums(place.sequence + lane() < sequences ? cost(place.sequence + lane()) : 0);
    const int owner = sums.owner(place.offset);
    if (owner >= 0) return {place.sequence + owner, place.offset - sums.before(owner)};
    place.offset -= sums.total();
  }
  return {sequences, 0};
}
