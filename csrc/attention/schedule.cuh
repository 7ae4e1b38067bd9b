// The order of the work. Each block stays resident and takes one query tile after another.
#pragma once
#include "ptx/types.cuh"

// Tiles are ranked from the end of the sequence. So under a causal mask the longest come first, and a tile that
// is only partly filled is the cheapest.
struct QueryTile {
  int batch_head, rank;
};

// Heads are taken in sections whose keys and values fit in L2 together; within a section, rank by rank. The one
// short section comes first, so that the last has enough small tiles to even out the finish.
struct Schedule {
  u32* taken;  // zero at launch; null if there is a block for every tile
  int tiles, ranks, section_heads, first_section_heads;

  DEVICE int first() const { return blockIdx.x; }
  DEVICE int next() const { return taken ? gridDim.x + atomicAdd(taken, 1) : tiles; }

  DEVICE QueryTile tile(u32 index) const {
    u32 first_head = 0, heads = first_section_heads;
    if (index >= heads * ranks) {
      index -= heads * ranks;
      first_head = heads + index / (section_heads * ranks) * section_heads;
      index %= section_heads * ranks;
      heads = section_heads;
    }
    return {int(first_head + index % heads), int(index / heads)};
  }
};
