// A warpgroup's weighted sum of values, laid out like its scores with channels for keys.
//
// Hopper adds FP8 products with only 13 bits below the accumulator's leading one, and truncates, so a long sum
// shrinks. Two things hold that back. Every FLUSH_KEYS keys the sum moves to an fp32 total in shared memory.
// And the weights are summed by the same instruction, against rows of ones, so the divisor shrinks with the sum.
#pragma once
#include "attention/result.cuh"
#include "sm90/storage.cuh"

template <class C>
struct Accumulator {
  using Shared = Storage<C>;
  static constexpr bool FP8 = Shared::FP8_VALUES;
  static constexpr bool SOFTMAX_SUMS = !FP8 || C::dropout;  // the tensor cores see only the weights that dropout keeps
  using RowSoftmax = Softmax<C::keys, Shared::INTEGER_SCORES, C::value_type, SOFTMAX_SUMS, C::unrounded_sums>;
  static constexpr int CHANNELS = C::value_dim / 2, COLUMNS = C::value_dim + (FP8 ? 8 : 0);
  static constexpr int STEPS = RowSoftmax::WEIGHT_WORDS / 4, FLUSH_KEYS = 512, FLUSH_TILES = FLUSH_KEYS / C::keys;

  float sum[COLUMNS / 2] = {};
  int room = FLUSH_TILES;  // tiles until the next flush
  bool flushed = false;

  // The last LATE_STEPS of the product's STEPS form a group of their own, which `await_early` does not wait for.
  template <int LATE_STEPS = 0>
  DEVICE void start_adding(u32 (&weights)[RowSoftmax::WEIGHT_WORDS], const typename Shared::Values& values) {
    pin(sum), pin(weights);
    wgmma_fence();
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if (step > 0 && step == STEPS - LATE_STEPS) wgmma_commit();
      const bool add = !FP8 || step > 0 || room < FLUSH_TILES;
      constexpr int SPLIT = C::value_dim > 128 ? 128 : 0;
      if constexpr (SPLIT > 0) add_columns<0, SPLIT>(weights, values, step, add);
      add_columns<SPLIT, COLUMNS - SPLIT>(weights, values, step, add);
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
      room = FLUSH_TILES, flushed = true;
    }
  }

  // Makes `sum` whole after the last tile.
  DEVICE WeightSums finish(Shared& shared, const RowSoftmax& softmax) {
    WeightSums weights = {};
    if constexpr (FP8) add_total(shared, softmax), weights.kept[0] = sum[CHANNELS], weights.kept[1] = sum[CHANNELS + 2];
    UNROLL for (int r = 0; r < 2; ++r) {
      // Otherwise the softmax's own sum only paces its loop, but has to be used or the compiler drops it.
      weights.all[r] = SOFTMAX_SUMS ? sum_over<4>(softmax.sum[r]) : weights.kept[r] + fminf(softmax.sum[0], 0);
      if (C::unrounded_sums) weights.unrounded[r] = sum_over<4>(softmax.unrounded[r]);
    }
    return weights;
  }

  // A finished sum goes to another block with an item for each row: its top, and its WeightSums.
  static constexpr int PARCEL_ITEMS = 2 + CHANNELS / 4;
  using Parcel = Cuts::Parcel<PARCEL_ITEMS>;

  DEVICE void hand_over(Parcel parcel, const RowSoftmax& softmax, const WeightSums& weights) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      parcel[r] = {softmax.top[r], weights.all[r], weights.kept[r], weights.unrounded[r]};
    }
    UNROLL for (int i = 0; i < CHANNELS; i += 4) parcel[2 + i / 4] = {sum[i], sum[i + 1], sum[i + 2], sum[i + 3]};
    parcel.send();
  }

  DEVICE void join(Parcel parcel, RowSoftmax& softmax, WeightSums& weights) {
    parcel.await();
    float own[2] = {}, other[2] = {};
    auto add = [&](float& total, float x, int r) { total = fmaf(total, own[r], x * other[r]); };
    UNROLL for (int r = 0; r < 2; ++r) {
      const float4 row = parcel[r];
      const float top = softmax.top[r];
      softmax.top[r] = max_nan(top, row.x);
      own[r] = softmax.decay_since(r, top), other[r] = softmax.decay_since(r, row.x);
      add(weights.all[r], row.y, r), add(weights.kept[r], row.z, r), add(weights.unrounded[r], row.w, r);
    }
    UNROLL for (int i = 0; i < CHANNELS; i += 4) {
      const float4 x = parcel[2 + i / 4];
      add(sum[i], x.x, 0), add(sum[i + 1], x.y, 0), add(sum[i + 2], x.z, 1), add(sum[i + 3], x.w, 1);
    }
  }

 private:
  template <int FIRST, int COUNT>
  DEVICE void add_columns(const u32* weights, const typename Shared::Values& values, int step, bool add) {
    Wgmma<COUNT>::template run<C::value_type, !FP8>(reinterpret_cast<u32*>(sum + FIRST / 2), weights + 4 * step,
                                                    FP8 ? values.columns(step, FIRST) : values.rows(step, FIRST), add);
  }

  // A thread's total of sum[i] to sum[i + 3]. After the channels come its rows' weights, and the tops they refer to.
  struct Total {
    float4* first;
    DEVICE explicit Total(Shared& shared, u32 index = thread())
        : first(shared.totals(index / GROUP_THREADS - 1) + index % GROUP_THREADS) {}
    DEVICE float4& operator[](int i) const { return first[i / 4 * GROUP_THREADS]; }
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
