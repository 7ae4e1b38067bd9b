// A Tile as the copy engine writes and wgmma reads it.
#pragma once
#include "attention/tile.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/pipeline.cuh"

template <int ROWS, int COLUMNS, int ITEM_BYTES, int SPARE_ROWS = 0>
struct OperandTile : Tile<ROWS, COLUMNS, ITEM_BYTES, SPARE_ROWS> {
  using Base = Tile<ROWS, COLUMNS, ITEM_BYTES, SPARE_ROWS>;
  using Base::panels, Base::PANELS, Base::SPAN;
  static constexpr int PANEL_BYTES = (ROWS + SPARE_ROWS) * SPAN, LOADED_BYTES = PANELS * ROWS * SPAN;

  DEVICE void load(const TensorMap& map, Barrier& barrier, int batch, int head, int row, int column = 0) {
    UNROLL for (int i = 0; i < PANELS; ++i) {
      load_tile(panels[i], map, barrier, batch, head, row, column + i * SPAN / ITEM_BYTES);
    }
  }

  // Of the rows from `first` on, as many as the map's tiles have.
  DEVICE void start_storing(u32 first, const TensorMap& map, int batch, int head, int row) const {
    UNROLL for (int i = 0; i < PANELS; ++i) store_tile(panels[i][first], map, batch, head, row, i * SPAN / ITEM_BYTES);
    commit_stores();
  }

  // Bytes 32 * step onward of every row from `row` on.
  DEVICE Operand columns(int step, u32 row = 0) const {
    return Operand::at<SPAN>(panels) + row * SPAN + (32 * step / SPAN * PANEL_BYTES + 32 * step % SPAN);
  }
  // Rows 16 * step onward from `column` on, as a transposed operand.
  DEVICE Operand rows(int step, u32 column = 0) const {
    return Operand::at<SPAN, PANEL_BYTES>(panels) + column * ITEM_BYTES / SPAN * PANEL_BYTES + 16 * step * SPAN;
  }

  // The copy engine gives zeros only past a tensor's end. Past a sequence's end it loads what is there, which may be
  // NaN. For a whole warpgroup; several may clear the same rows.
  template <int GROUPS>
  DEVICE void clear_from(int row, int group) {
    _Pragma("unroll 1") for (int at = row * SPAN + 16 * (thread() % GROUP_THREADS); at < ROWS * SPAN;
                             at += 16 * GROUP_THREADS) {
      UNROLL for (int i = 0; i < PANELS; ++i) *reinterpret_cast<uint4*>(&panels[i][0][0] + at) = {};
    }
    fence_async_proxy(), sync_group<GROUPS>(group);
  }
};
