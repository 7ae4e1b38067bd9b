// How the warpgroups of a block wait for each other: one loads, the others compute.
#pragma once
#include "ptx/barrier.cuh"
#include "ptx/warp.cuh"

constexpr int GROUP_THREADS = 128;

// The first of a thread's two rows among those of its warpgroup.
DEVICE int first_row() {
  const u32 index = thread();
  return index % GROUP_THREADS / 32 * 16 + index % 32 / 4;
}

// The barriers of a ring of buffers. `n` counts the items that have passed through it; item n lies in n % STAGES.
template <int STAGES>
struct Ring {
  Barrier filled[STAGES], emptied[STAGES];

  DEVICE void init(int writing_warps, int reading_warps) {
    UNROLL for (int s = 0; s < STAGES; ++s) filled[s].init(writing_warps), emptied[s].init(reading_warps);
  }

  // For the writers. The copy engine completes an item that is announced; one that is handed over is complete.
  DEVICE void await_room(u32 n) { emptied[n % STAGES].wait(~(n / STAGES) & 1); }
  DEVICE Barrier& announce(u32 n, int bytes) {
    filled[n % STAGES].arrive_expecting(bytes);
    return filled[n % STAGES];
  }
  DEVICE void hand_over(u32 n) { filled[n % STAGES].arrive_as_warp(); }

  // For every reading warp.
  DEVICE void await(u32 n) { filled[n % STAGES].wait(n / STAGES & 1); }
  DEVICE void release(u32 n) { emptied[n % STAGES].arrive_as_warp(); }
};

// The computing warpgroups take turns at the tensor cores, so that one's softmax runs beside another's products.
template <int GROUPS>
struct Turns {
  int group;

  DEVICE explicit Turns(int group) : group(group) {
    if (group == GROUPS - 1) pass();
  }
  DEVICE void take() const { named_sync<2 * GROUP_THREADS>(1 + group); }
  DEVICE void pass() const { named_arrive<2 * GROUP_THREADS>(group == GROUPS - 1 ? 1 : 2 + group); }
};

template <int GROUPS>
DEVICE void sync_group(int group) { named_sync<GROUP_THREADS>(1 + GROUPS + group); }
