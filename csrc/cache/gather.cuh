// Copies rows that may lie anywhere into a Tile, with no help from the copy engine.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

// A warp's share of the copy: ROWS rows from `first_row` on, of which it takes every WARPS-th run.
template <class Tile, int ROWS, int WARPS>
struct Gather {
  static constexpr int LANES = Tile::SPAN / 16, RUN = 32 / LANES;  // a run is the rows that one instruction copies

  Tile& tile;
  int first_row, warp;

  // Lane l has the address of row l. A null row arrives as zeros, and so does whatever follows a row's `bytes`.
  // Each 16 bytes of the tile get PIECE_BYTES.
  template <int PIECE_BYTES = 16, bool ONCE = false>
  DEVICE void start(const char* own_row, int bytes) const {
    for_each_run([&](u32 row, u32 column) {
      const u64 source = __shfl_sync(WHOLE_WARP, u64(own_row), row);
      const char* first = reinterpret_cast<const char*>(source) + PIECE_BYTES * column;
      UNROLL for (int piece = 0; piece < Tile::PANELS * LANES; piece += LANES) {
        const bool valid = (source != 0) & (PIECE_BYTES * (piece + column) < bytes);
        copy_or_clear<PIECE_BYTES, ONCE>(place(row, column, piece), first + PIECE_BYTES * piece, valid);
      }
    });
  }

  // Once the e4m3 values that start<8> fetched have arrived. Each thread finds its own copies.
  template <Dtype TYPE>
  DEVICE void widen() const {
    for_each_run([&](u32 row, u32 column) {
      UNROLL for (int piece = 0; piece < Tile::PANELS * LANES; piece += LANES) {
        const uint2 codes = *reinterpret_cast<uint2*>(place(row, column, piece));
        *reinterpret_cast<uint4*>(place(row, column, piece)) = {
            widen_e4m3<TYPE>(codes.x), widen_e4m3<TYPE>(codes.x >> 16),
            widen_e4m3<TYPE>(codes.y), widen_e4m3<TYPE>(codes.y >> 16)};
      }
    });
  }

 private:
  // The swizzle repeats every eight rows. Spelt out, that leaves the compiler two addresses and constant offsets.
  DEVICE char* place(u32 row, u32 column, int piece) const {
    constexpr int PANEL_BYTES = sizeof(tile.panels[0]);
    return tile.piece(row % 8, column) + (first_row + row / 8 * 8) * Tile::SPAN + piece / LANES * PANEL_BYTES;
  }

  template <class Action>
  DEVICE void for_each_run(Action action) const {
    const u32 own = thread() % 32;
    UNROLL for (u32 run = 0; run < ROWS / RUN; run += WARPS) {
      const u32 row = (run + (WARPS > 1 ? warp : 0)) * RUN + own / LANES;
      if (ROWS / RUN % WARPS == 0 || (run + warp) * RUN < ROWS) action(row, own % LANES);
    }
  }
};

template <int ROWS, int WARPS = 1, class Tile>
DEVICE Gather<Tile, ROWS, WARPS> gather(Tile& tile, int first_row, int warp = 0) { return {tile, first_row, warp}; }
