// From a Tile to the B operands of mma.sync.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

// Loads 16 rows by 32 bytes, for two products. Each has 8 of the rows, or if TRANSPOSED 16 of the bytes. The swizzle is
// spelt out, which leaves the compiler four addresses and constant offsets.
template <class Tile, bool TRANSPOSED>
struct OperandLoader {
  u32 first;

  DEVICE explicit OperandLoader(Tile& tile, u32 l = lane())
      : first(shared_address(TRANSPOSED ? tile.square(0, 0, l) : tile.key_square(0, 0, l))) {}

  DEVICE void operator()(u32 (&m)[4], int row, int byte) const {
    const int offset = row * Tile::SPAN + byte / Tile::SPAN * sizeof(Tile::panels[0]);
    load_matrices<TRANSPOSED>(m, (first ^ byte % Tile::SPAN) + offset);
  }
};
