// From a band's sums to its rows of the output and of lse.
#pragma once
#include "attention/band.cuh"
#include "attention/output.cuh"

// The sums of each row's weights. Only FP8 values need that of the ones that dropout has kept.
struct WeightSums {
  float all[2], kept[2], unrounded[2];
};

// Turns the sums into the output's rows, and stores lse.
template <class C, int ROWS, class Place, class RowSoftmax>
DEVICE void normalize(const Band<C, ROWS, Place>& band, const RowSoftmax& softmax, WeightSums& weights, float* sum) {
  const CallParams& p = band.p;
  const Work& work = band.work;
  const Span span = work.sequence.queries;
  const int row = band.query(0);
  if (Features<C>::CACHE && work.gain != work.gain) weights.all[0] = weights.all[1] = work.gain;
  const bool empty[2] = {weights.all[0] == 0 || row >= span.length, weights.all[1] == 0 || row + 8 >= span.length};
  float gain[2] = {1, 1}, factor[2], mass[2];
  if (__builtin_expect(p.lse || p.terms.sinks, 0)) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float removed = C::quantized_keys && !C::softcap ? band.place.mean_score(r) : 0;
      float lse = empty[r] ? -infinity() : softmax.log_sum_exp(r, weights.all[r]) + removed;
      if (p.terms.sinks) gain[r] = add_sink(lse, p.terms.sinks[work.head]);
      if (!p.lse || row + 8 * r >= span.rows || quad_lane() > 0) continue;
      p.lse[band.row_index(r)] = lse;
      if (!p.remainder) continue;
      float rest = softmax.log_sum_exp(r, C::unrounded_sums ? weights.unrounded[r] : weights.all[r], lse - removed);
      if (p.terms.sinks) add_sink(rest, p.terms.sinks[work.head] - lse);
      p.remainder[band.row_index(r)] = empty[r] ? 0 : rest;
    }
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    factor[r] = __fdividef(C::dropout ? gain[r] * p.dropout.gain : gain[r], weights.all[r]);
    if constexpr (C::cache_type == Dtype::e4m3) factor[r] = scaled(factor[r], work.gain, work.gain);
    mass[r] = C::dropout ? weights.kept[r] * factor[r] : gain[r];
  }
  scale_rows<C::value_dim>(sum, factor);
  if (Features<C>::FP8_VALUES && band.tiles.end > 0) {
    await_previous_grid();
    dequantize<C::value_dim>(sum, mass, p.values, band.kv_head_index(), p.problem.value_dim);
  }
  if (__builtin_expect(any_lane(empty[0] | empty[1]), 0)) {
    UNROLL for (int i = 0; i < C::value_dim / 2; ++i) sum[i] = empty[row_of(i)] ? 0 : sum[i];
  }
}

template <class C, int ROWS, class Place>
DEVICE void store_rows(const Band<C, ROWS, Place>& band, const float* sum) {
  const CallParams& p = band.p;
  const Work& work = band.work;
  const Span span = work.sequence.queries;
  const int row = band.query(0);
  char* const destination = p.out.row(work.batch, work.head, span.start + row);
  UNROLL for (int r = 0; r < 2; ++r) {
    const int channels = row + 8 * r < span.rows ? p.problem.value_dim : 0;
    store_row<C::dtype, C::value_dim>(destination + 8 * r * p.out.token_stride, sum, r, channels);
  }
}
