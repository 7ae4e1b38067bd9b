// The copy engine (sm90 and newer).
#pragma once
#include "ptx/barrier.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Starts loading one tile of a (batch, head, row, column) tensor; its bytes count towards `barrier`.
DEVICE void load_tile(void* tile, const TensorMap& map, Barrier& barrier, int batch, int head, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
      ::"r"(shared_address(tile)), "l"(&map), "r"(shared_address(&barrier)),
      "r"(column), "r"(row), "r"(head), "r"(batch)
      : "memory");
}
