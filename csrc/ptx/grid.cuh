// Lets a kernel start while the one before it in the stream is still running. This takes effect only if the later
// kernel was launched as a dependent, which it is only on Hopper.
#pragma once
#include "ptx/types.cuh"

DEVICE void let_next_grid_start() {
  if constexpr (HOPPER) asm volatile("griddepcontrol.launch_dependents;");
}

// What the previous kernel wrote may be read after this, with ordinary loads: __ldg can be moved above it.
DEVICE void await_previous_grid() {
  if constexpr (HOPPER) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// A flag in global memory by which one block tells another that what it wrote is there.
DEVICE void store_release(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

// Flags and counters, which one block of an earlier kernel clears.
struct Zeros {
  u32* words;
  i64 count;

  DEVICE void write() const {
    _Pragma("unroll 1") for (int i = threadIdx.x; i < int(count); i += blockDim.x) words[i] = 0;
  }
};

// Keeps the compiler from putting off the work on a 64-bit value until after such a wait.
template <class T>
DEVICE void settle(T& value) { asm volatile("" : "+l"(value)); }

// A barrier for the threads of a cluster, whose blocks the card always runs together. It orders what they wrote.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
