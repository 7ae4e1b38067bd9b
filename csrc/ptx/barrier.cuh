// Barriers among some of a block's threads, and between them and the copy engine.
#pragma once
#include "ptx/types.cuh"

// True in one lane of the warp, all of which must ask.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Lives in shared memory. A phase ends once all arrivals, and all the bytes that they announced, have come.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // One arrival for the whole warp. A branch here would make ptxas take what follows for divergent.
  DEVICE void arrive_as_warp() {
    asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Waits until the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  DEVICE void wait(u32 parity) {
    asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// The hardware's numbered barriers. Number 0 belongs to __syncthreads.
template <int THREADS>
DEVICE void named_sync(int number) { asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory"); }

// For a whole block whose warps come by different instructions, which neither bar.sync nor __syncthreads allows.
template <int THREADS>
DEVICE void sync_from_anywhere(int number) {
  asm volatile("barrier.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

template <int THREADS>
DEVICE void named_arrive(int number) { asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory"); }

// Orders this thread's ordinary accesses to shared memory before later ones by the copy engine or by wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
