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

// The same for a run of bytes, a multiple of 16 that is aligned at both ends.
DEVICE void load_bytes(void* shared, const void* global, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// Starts storing one tile of such a tensor. For a whole warp, which then commits its stores.
DEVICE void store_tile(const void* tile, const TensorMap& map, int batch, int head, int row, int column) {
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff;"
               "@one cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];}"
               ::"l"(&map), "r"(shared_address(tile)), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Starts storing an aligned run of bytes, and commits that.
DEVICE void store_bytes(void* global, const void* shared, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(global), "r"(shared_address(shared)), "r"(bytes) : "memory");
}

// Starts adding an aligned run of floats to those in global memory, each atomically.
DEVICE void add_floats(void* global, const void* shared, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(global), "r"(shared_address(shared)), "r"(bytes) : "memory");
}

// Waits until this thread's stores and additions are complete, or ONLY_READ from shared memory.
template <bool ONLY_READ>
DEVICE void await_stores() {
  if constexpr (ONLY_READ) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  else asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// A counter in global memory, which only rises, by which blocks order what their copy engines do.
DEVICE int acquire_turn(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1]; fence.proxy.async.global;" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

DEVICE void release_turn(int* counter, int value) {
  asm volatile("fence.proxy.async.global; red.release.gpu.global.max.s32 [%0], %1;"
               ::"l"(counter), "r"(value) : "memory");
}
