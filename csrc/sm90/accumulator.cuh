// A warpgroup's weighted sum of values, laid out like its scores with channels for keys.
//
// Hopper adds FP8 products with only 13 bits below the accumulator's leading one, and truncates, so a long sum
// shrinks. Two things hold that back. Every C::flush_tiles tiles the sum moves to an fp32 total in shared memory.
// And the weights are summed by the same instruction, against rows of ones, so the divisor shrinks with the sum.
#pragma once
#include "attention/softmax.cuh"
#include "sm90/storage.cuh"

template <class C>
struct Accumulator {
  using Shared = Storage<C>;
  using RowSoftmax = Softmax<KEY_BLOCK, C::score_type, C::value_type>;
  static constexpr bool FP8 = Shared::FP8_VALUES;
  static constexpr int CHANNELS = C::head_dim / 2, COLUMNS = C::head_dim + (FP8 ? 8 : 0);
  static constexpr int STEPS = RowSoftmax::WEIGHT_WORDS / 4;

  float sum[COLUMNS / 2] = {};
  int room = C::flush_tiles;  // tiles until the next flush
  bool flushed = false;

  // The last LATE_STEPS of the product's STEPS form a group of their own, which `await_early` does not wait for.
  template <int LATE_STEPS = 0>
  DEVICE void start_adding(u32 (&weights)[RowSoftmax::WEIGHT_WORDS], const typename Shared::Values& values) {
    pin(sum), pin(weights);
    wgmma_fence();
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if (step > 0 && step == STEPS - LATE_STEPS) wgmma_commit();
      const bool add = !FP8 || step > 0 || room < C::flush_tiles;
      Wgmma<COLUMNS>::template run<C::value_type, !FP8>(reinterpret_cast<u32*>(sum), weights + 4 * step,
                                                       FP8 ? values.columns(step) : values.rows(step), add);
    }
    wgmma_commit();
    --room;
  }

  template <int LATE_STEPS>
  DEVICE void await_early() const {
    if constexpr (LATE_STEPS < STEPS) wgmma_wait<(LATE_STEPS > 0)>();
  }

  DEVICE void await() { wgmma_wait<0>(), pin(sum); }

  DEVICE void rescale(const float (&decay)[2]) {
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) sum[i] *= decay[row_of(i)];
  }

  // Only if another tile will be added, since that is what clears `sum`.
  DEVICE void flush_if_due(Shared& shared, const RowSoftmax& softmax) {
    if constexpr (FP8) {
      if (__builtin_expect(room > 0, true)) return;
      add_total(shared, softmax);
      const Total total(shared);
      UNROLL for (int i = 0; i < CHANNELS; i += 4) total[i] = {sum[i], sum[i + 1], sum[i + 2], sum[i + 3]};
      total[CHANNELS] = {sum[CHANNELS], sum[CHANNELS + 2], softmax.top[0], softmax.top[1]};
      room = C::flush_tiles, flushed = true;
    }
  }

  // Makes `sum` whole after the last tile, and returns the sum of each row's weights.
  DEVICE float2 finish(Shared& shared, const RowSoftmax& softmax) {
    if constexpr (FP8) {
      add_total(shared, softmax);
      // The softmax's own sum only paces its loop, but has to be used or the compiler drops it.
      return {fmaf(softmax.sum[0], 0, sum[CHANNELS]), sum[CHANNELS + 2]};
    } else {
      return {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
    }
  }

 private:
  // A thread's total of sum[i] to sum[i + 3]. After the channels come its rows' weights, and the tops they refer to.
  struct Total {
    float4* first;
    DEVICE explicit Total(Shared& shared) : first(shared.totals + (thread() - GROUP_THREADS)) {}
    DEVICE float4& operator[](int i) const { return first[i / 4 * Shared::COMPUTING_THREADS]; }
  };

  DEVICE void add_total(Shared& shared, const RowSoftmax& softmax) {
    if (!flushed) return;
    const Total total(shared);
    const float4 rows = total[CHANNELS];
    const float decay[2] = {softmax.decay_since(0, rows.z), softmax.decay_since(1, rows.w)};
    sum[CHANNELS] += rows.x * decay[0], sum[CHANNELS + 2] += rows.y * decay[1];
    UNROLL for (int i = 0; i < CHANNELS; i += 4) {
      const float4 earlier = total[i];
      sum[i] += earlier.x * decay[0], sum[i + 1] += earlier.y * decay[0];
      sum[i + 2] += earlier.z * decay[1], sum[i + 3] += earlier.w * decay[1];
    }
  }
};
