// What the backward's three kernels keep for each run of 16 queries. meta/backward.py has the formulas.
#pragma once
#include "attention/problem.cuh"
#include "ptx/math.cuh"

constexpr int RUN_ROWS = 16;
// Q, K, V and dO are held WIDTH channels wide. A block works out the gradients of one slice of those, and dQ is added
// up in parts of 64.
constexpr int WIDTH = Config::width, SLICE = WIDTH < 128 ? WIDTH : 128, SLICES = WIDTH / SLICE, PARTS = SLICE / 64;

template <bool FP8>
struct alignas(16) RunFacts {
  static constexpr u32 IDLE = 0xffff, FAR = 0x10000;

  // P = 2^((score - top) * log2(e) + offset). `top` is 0 unless the row's scores are too far from zero for that.
  float top[RUN_ROWS], offset[RUN_ROWS], delta[RUN_ROWS];
  u32 flags;  // bit i: row i has no gradient, and its q and dO may be anything. FAR: a row has a top.
  u32 padding[3];

  DEVICE void clear(int row) { top[row] = 0, offset[row] = -infinity(), delta[row] = 0; }
};

template <>
struct RunFacts<true> : RunFacts<false> {
  float query_scale[RUN_ROWS], mean_score[RUN_ROWS];  // score = product * query_scale * K's scale + mean_score
  float gradient_scale[RUN_ROWS], center[RUN_ROWS];   // dO . v = product * gradient_scale + center
  float score_gradients[RUN_ROWS];                    // what the row's dS should add up to

  DEVICE void clear(int row) {
    RunFacts<false>::clear(row);
    query_scale[row] = mean_score[row] = gradient_scale[row] = center[row] = 0;
  }
};

using Facts = RunFacts<Config::fp8>;

// A run's sums for one slice of dQ, transposed, as a warpgroup holds them: by part, half of the run and thread.
struct RunSums {
  float4 words[PARTS][2][128];
};

// Each head has `slots` runs. In a packed call they are the slots of its Tokens, counted from -1.
struct Runs {
  Facts* facts;
  RunSums* sums;  // by slice first
  // Laid out like `sums`. A turn is 0 while its sums are unwritten; in a deterministic call it is then 1 + the last
  // key tile that has added to them. If there are no turns, the sums are cleared first.
  int* turns;
  i64 count, slots;

  // The first of a sequence's.
  DEVICE i64 first(const Problem& problem, int sequence, int head) const {
    if constexpr (Config::packed) return head * slots + problem.queries.first_slot<RUN_ROWS>(sequence) + 1;
    else return (i64(sequence) * problem.heads + head) * slots;
  }
};
