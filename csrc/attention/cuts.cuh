// Query tiles that several blocks compute, each over some of the keys.
//
// The tiles of the last wave are cut into equal parts, and each job takes the same number of consecutive parts. So it
// has at most two pieces: one that it hands over, and then one that ends a tile. That one joins the tile's other
// pieces, all of earlier jobs, and stores the result. A job therefore never waits for a later one. So no wait is
// endless if blocks start in the order of their indices, which every card does though no manual promises it.
#pragma once
#include "ptx/grid.cuh"
#include "ptx/warp.cuh"

struct Piece {
  static constexpr int HANDED_OVER = -1;

  int slot, joins;  // it is HANDED_OVER in its slot, or joins the pieces in so many slots before that
};

struct Cuts {
  int* handed;  // by slot and warp; cleared by an earlier kernel
  float4* slots;
  int first_job, tiles, parts, parts_a_job;

  // Parts `from` up to `to` of the tile that would have been this `job`. There may be none.
  struct Range {
    int job, from, to;
    Piece piece;
  };

  DEVICE Range range(int job, bool ends_tile) const {
    if (job < first_job) return {job, 0, parts, {}};
    const u32 slot = job - first_job, start = slot * parts_a_job, end = min(start + parts_a_job, tiles * parts);
    const u32 tile = (ends_tile ? start : end) / parts, base = tile * parts;
    const int from = max(start, base) - base, to = min(end - base, parts);
    if (!ends_tile) return {first_job + int(tile), from, to, {int(slot), Piece::HANDED_OVER}};
    return {first_job + int(tile), from, to == parts ? to : from, {int(slot), int(slot - base / parts_a_job)}};
  }

  // One warp's place in a slot, which has ITEMS for each lane.
  template <int ITEMS>
  struct Parcel {
    int* flag;
    float4* first;

    DEVICE float4& operator[](int i) const { return first[32 * i]; }

    DEVICE void send() const {
      __syncwarp();
      if (lane() == 0) store_release(flag, 1);
    }
    DEVICE void await() const {
      while (any_lane(!load_acquire(flag))) {}
    }
  };

  template <int WARPS, int ITEMS>
  DEVICE Parcel<ITEMS> parcel(int slot, int warp) const {
    await_previous_grid();
    const int index = slot * WARPS + warp;
    return {handed + index, slots + index * 32 * ITEMS + lane()};
  }
};
