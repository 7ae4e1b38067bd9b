// From a warpgroup's sums to its rows of the output and of lse.
#pragma once
#include "attention/output.cuh"
#include "sm90/share.cuh"

template <class C>
struct Result {
  using Shared = Storage<C>;

  const Share<C>& share;
  Accumulator<C>& accumulator;
  typename Accumulator<C>::RowSoftmax& softmax;
  const ForwardParams& p = share.p;
  const Work& work = share.work;
  typename Accumulator<C>::Weights weights = accumulator.finish(share.shared, softmax);

  // With C::stages_output, the copy engine goes on reading from the room of `queries`.
  DEVICE void deliver(typename Shared::Queries& queries) {
    if (Shared::CUTS && __builtin_expect(work.piece.joins != 0, false)) {
      const auto [slot, joins] = work.piece;
      if (joins == Piece::HANDED_OVER) return accumulator.hand_over(parcel(slot), softmax, weights);
      _Pragma("unroll 1") for (int at = slot - joins; at < slot; ++at) accumulator.join(parcel(at), softmax, weights);
    }
    normalize();
    if constexpr (C::stages_output) start_storing(reinterpret_cast<typename Shared::Output&>(queries));
    else store();
  }

 private:
  DEVICE auto parcel(int slot) const {
    return p.cuts.template parcel<4 * C::groups, Accumulator<C>::PARCEL_ITEMS>(slot, thread() / 32 - 4);
  }

  // Turns the sums into the output's rows, and stores lse.
  DEVICE void normalize() {
    const Span span = work.sequence.queries;
    const int row = share.query(0);
    if (Shared::CACHE && work.gain != work.gain) weights.all[0] = weights.all[1] = work.gain;
    const bool empty[2] = {weights.all[0] == 0 || row >= span.length, weights.all[1] == 0 || row + 8 >= span.length};
    float gain[2] = {1, 1}, factor[2], mass[2];
    if (__builtin_expect(p.lse || p.terms.sinks, 0)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const float removed = C::quantized_keys && !C::softcap ? share.mean_score(r) : 0;
        float lse = empty[r] ? -infinity() : softmax.log_sum_exp(r, weights.all[r]) + removed;
        if (p.terms.sinks) gain[r] = add_sink(lse, p.terms.sinks[work.head]);
        if (!p.lse || row + 8 * r >= span.rows || quad_lane() > 0) continue;
        p.lse[share.row_index(r)] = lse;
        if (!p.remainder) continue;
        float rest = softmax.log_sum_exp(r, C::unrounded_sums ? weights.unrounded[r] : weights.all[r], lse - removed);
        if (p.terms.sinks) add_sink(rest, p.terms.sinks[work.head] - lse);
        p.remainder[share.row_index(r)] = empty[r] ? 0 : rest;
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      factor[r] = __fdividef(C::dropout ? gain[r] * p.dropout.gain : gain[r], weights.all[r]);
      if constexpr (C::cache_type == Dtype::e4m3) factor[r] = scaled(factor[r], work.gain, work.gain);
      mass[r] = C::dropout ? weights.kept[r] * factor[r] : gain[r];
    }
    scale_rows<C::value_dim>(accumulator.sum, factor);
    if (Shared::FP8_VALUES && share.tiles.end > 0) {
      await_previous_grid();
      dequantize<C::value_dim>(accumulator.sum, mass, p.values, share.kv_head_index(), p.problem.value_dim);
    }
    if (__builtin_expect(any_lane(empty[0] | empty[1]), 0)) {
      UNROLL for (int i = 0; i < C::value_dim / 2; ++i) accumulator.sum[i] = empty[row_of(i)] ? 0 : accumulator.sum[i];
    }
  }

  DEVICE void store() const {
    const Span span = work.sequence.queries;
    const int row = share.query(0);
    char* const destination = p.out.row(work.batch, work.head, span.start + row);
    UNROLL for (int r = 0; r < 2; ++r) {
      const int channels = row + 8 * r < span.rows ? p.problem.value_dim : 0;
      store_row<C::dtype, C::value_dim>(destination + 8 * r * p.out.token_stride, accumulator.sum, r, channels);
    }
  }

  // Each warp sends its own 16 rows. The copy engine leaves out what lies past the tensor's rows and channels.
  DEVICE void start_storing(typename Shared::Output& tile) const {
    if constexpr (!C::queries_in_registers) sync_group<C::groups>(share.group);
    const u32 index = thread(), first = uniform(index % GROUP_THREADS / 32 * 16);
    UNROLL for (int i = 0; i < C::value_dim / 2; i += 8) {
      u32 words[4];
      const float* sum = accumulator.sum + i;
      UNROLL for (int w = 0; w < 4; ++w) words[w] = pack<C::dtype>(sum[2 * w], sum[2 * w + 1]);
      store_matrices(shared_address(tile.piece(first + index % 16, i / 4 + index / 16 % 2)), words);
    }
    fence_async_proxy(), __syncwarp();
    tile.start_storing(first, p.out_map, work.batch, work.head, share.first_query + first);
  }
};
