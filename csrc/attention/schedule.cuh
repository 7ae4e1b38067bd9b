// The order of the work. Each block stays resident and takes one query tile after another.
#pragma once
#include "ptx/types.cuh"

// Tiles are ranked from the end of the sequence. So under a causal mask the longest come first, and a tile that
// is only partly filled is the cheapest.
struct QueryTile {
  int batch_head, rank;
  u32 groups;  // bit g says whether to compute the tile's g-th run of queries
};

// Heads are taken in sections whose keys and values fit in L2 together; within a section, rank by rank. The one
// short section comes first, so that the last has enough small tiles to even out the finish.
//
// Tiles from `first_shared` on would leave most of the last wave idle, so `sharers` blocks divide each one's queries.
struct Schedule {
  u32* taken;  // zero at launch; if null, the blocks take the jobs in strict rotation
  int jobs, ranks, section_heads, first_section_heads, first_shared, sharers;

  DEVICE int first() const { return blockIdx.x; }
  DEVICE int after(int job) const { return gridDim.x + (taken ? atomicAdd(taken, 1) : job); }

  DEVICE QueryTile tile(u32 job) const {
    u32 index = job, groups = ~0u;
    if (job >= first_shared) {
      index = first_shared + (job - first_shared) / sharers;
      groups = (1 | 1 << sharers) << (job - first_shared) % sharers;
    }
    u32 first_head = 0, heads = first_section_heads;
    if (index >= heads * ranks) {
      index -= heads * ranks;
      first_head = heads + index / (section_heads * ranks) * section_heads;
      index %= section_heads * ranks;
      heads = section_heads;
    }
    return {int(first_head + index % heads), int(index / heads), groups};
  }
};
