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

  float sum[COLUMNS / 2] = {};

  DEVICE void start_adding(u32 (&weights)[RowSoftmax::WEIGHT_WORDS], const typename Shared::Values& values) {
    pin(sum), pin(weights);
    wgmma_fence();
    UNROLL for (int step = 0; step < RowSoftmax::WEIGHT_WORDS / 4; ++step) {
      Wgmma<COLUMNS>::template run<C::value_type, true, !FP8>(reinterpret_cast<u32*>(sum), weights + 4 * step,
                                                             FP8 ? values.columns(step) : values.rows(step));
    }
    wgmma_commit();
  }

  DEVICE void await() { wgmma_wait<0>(), pin(sum); }

  DEVICE void follow(const RowSoftmax& softmax) {
    if (softmax.raised) {
      UNROLL for (int i = 0; i < COLUMNS / 2; ++i) sum[i] *= softmax.decay[row_of(i)];
    }
  }

  // To be called when `tiles` tiles have been added and more will follow.
  DEVICE void flush_if_due(Shared& shared, const RowSoftmax& softmax, int tiles) {
    if constexpr (FP8) {
      if (u32(tiles) % C::flush_tiles) return;
      add_total(shared, softmax, tiles);
      const Total total(shared);
      UNROLL for (int i = 0; i < CHANNELS; i += 4) total[i] = {sum[i], sum[i + 1], sum[i + 2], sum[i + 3]};
      total[CHANNELS] = {sum[CHANNELS], sum[CHANNELS + 2], softmax.top[0], softmax.top[1]};
      UNROLL for (float& x : sum) x = 0;
    }
  }

  // Makes `sum` whole after the last of `tiles` tiles, and returns the sum of each row's weights.
  DEVICE float2 finish(Shared& shared, const RowSoftmax& softmax, int tiles) {
    if constexpr (FP8) {
      add_total(shared, softmax, tiles);
      return {sum[CHANNELS], sum[CHANNELS + 2]};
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

  DEVICE void add_total(Shared& shared, const RowSoftmax& softmax, int tiles) {
    if (tiles <= C::flush_tiles) return;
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
