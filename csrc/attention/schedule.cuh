// The order of the work. Each block stays resident and takes one query tile after another.
#pragma once
#include "attention/problem.cuh"
#include "ptx/grid.cuh"

// Tiles are ranked from the end of the sequence. So under a causal mask the longest come first, and a tile that
// is only partly filled is the cheapest.
struct QueryTile {
  int sequence, head, rank;
};

// Heads are taken in sections whose keys and values fit in L2 together; within a section, rank by rank. The one
// short section comes first, so that the last has enough small tiles to even out the finish.
struct Sections {
  u32 ranks, heads, first_heads;

  // The head and the rank.
  DEVICE uint2 place(u32 index) const {
    u32 first_head = 0, count = first_heads;
    if (index >= count * ranks) {
      index -= count * ranks;
      first_head = count + index / (heads * ranks) * heads;
      index %= heads * ranks;
      count = heads;
    }
    return {first_head + index % count, index / count};
  }
};

struct Schedule {
  u32* taken;  // cleared by an earlier kernel; if null, the blocks take the jobs in strict rotation
  int jobs;
  Sections sections;  // of a dense call, over the heads of all its sequences
  int groups;         // of 64 queries, in each of its tiles
  int mirrored;       // the first job of a wave that takes its tiles in reverse
  int cached_keys;    // of a packed call: how many, of any heads, a section may have

  DEVICE int first() const { return blockIdx.x; }
  DEVICE int after(int job) const {
    if (!taken) return gridDim.x + job;
    await_previous_grid();
    return gridDim.x + atomicAdd(taken, 1);
  }

  DEVICE QueryTile dense_tile(const Problem& problem, u32 job) const {
    const u32 in_wave = job - mirrored;
    const auto [head, rank] = sections.place(in_wave < gridDim.x ? mirrored + gridDim.x - 1 - in_wave : job);
    return {int(head / problem.heads), int(head % problem.heads), int(rank)};
  }

  // There is a job for each slot and head. The last rank may lie before the sequence's start.
  template <int TILE_QUERIES>
  DEVICE QueryTile packed_tile(const Problem& problem, u32 job) const {
    const u32 heads = problem.heads;
    const int sequence = problem.queries.sequence_of<TILE_QUERIES>(job / heads - 1);
    const int first_slot = problem.queries.first_slot<TILE_QUERIES>(sequence);
    const u32 ranks = problem.queries.first_slot<TILE_QUERIES>(sequence + 1) - first_slot;
    const u32 keys = problem.keys.span<true>(sequence).length;
    return tile_within(problem, sequence, ranks, keys, job - (first_slot + 1) * heads);
  }

  // `job` counts from the sequence's first.
  DEVICE QueryTile tile_within(const Problem& problem, int sequence, u32 ranks, u32 keys, u32 job) const {
    const u32 heads = problem.heads;
    const u32 section = clamp(cached_keys / (keys + 1), 1, problem.kv_heads) * (heads / problem.kv_heads);
    const auto [head, rank] = Sections{ranks, section, (heads - 1) % section + 1}.place(job);
    return {sequence, int(head), int(rank)};
  }
};
