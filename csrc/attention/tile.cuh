// A matrix in shared memory, in swizzled panels up to 128 bytes wide.
#pragma once
#include "ptx/types.cuh"

// SPARE_ROWS follow each panel, and are not loaded. The last panel may be wider than what is left of a row.
template <int ROWS, int COLUMNS, int ITEM_BYTES, int SPARE_ROWS = 0>
struct alignas(1024) Tile {
  static constexpr int SPAN = COLUMNS * ITEM_BYTES <= 64 ? 64 : 128, PANELS = ceil_div(COLUMNS * ITEM_BYTES, SPAN);

  char panels[PANELS][ROWS + SPARE_ROWS][SPAN];

  // Bytes 16 * piece onward of a row.
  DEVICE char* piece(u32 row, u32 piece) {
    constexpr u32 PIECES = SPAN / 16;
    return &panels[piece / PIECES][row][16 * (piece % PIECES ^ row * SPAN / 128 % PIECES)];
  }

  // A lane's address, to load two pieces of 16 rows: the first piece's rows, in two halves, then the second's.
  DEVICE char* square(int row, int first, u32 lane) { return piece(row + lane % 16, first + lane / 16); }
  // The same with the first eight rows of both pieces first, which is how a product takes keys.
  DEVICE char* key_square(int row, int first, u32 lane) {
    return piece(row + lane / 16 * 8 + lane % 8, first + lane / 8 % 2);
  }
};
