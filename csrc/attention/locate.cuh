// Finds a place in a call's work, where the amount that each sequence has is known only on the device.
#pragma once
#include "ptx/warp.cuh"

struct Location {
  int sequence;  // the number of sequences, if the place lies past all the work
  i64 offset;    // within that sequence's work
};

// cost(s) is the work of sequence s, and choose(total) the place that is wanted. For the whole warp: each lane adds up
// a stretch of the sequences, and the search goes on in the stretch that has the place.
template <class Cost, class Choose>
DEVICE Location locate(int sequences, Cost cost, Choose choose) {
  Location found{0, -1};
  int count = sequences;
  _Pragma("unroll 1") do {
    const int stretch = ceil_div(count, 32), end = min((lane() + 1) * stretch, count);
    i64 own = 0;
    _Pragma("unroll 1") for (int i = lane() * stretch; i < end; ++i) own += cost(found.sequence + i);
    i64 so_far = own;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const i64 earlier = __shfl_up_sync(WHOLE_WARP, so_far, step);
      if (lane() >= step) so_far += earlier;
    }
    if (found.offset < 0) found.offset = choose(__shfl_sync(WHOLE_WARP, so_far, 31));
    const int owner = __ffs(__ballot_sync(WHOLE_WARP, so_far > found.offset)) - 1;
    if (owner < 0) return {sequences, 0};
    found.sequence += owner * stretch, found.offset -= __shfl_sync(WHOLE_WARP, so_far - own, owner);
    count = min(stretch, count - owner * stretch);
  } while (count > 1);
  return found;
}
