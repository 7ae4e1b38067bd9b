// From a warpgroup's sums to its rows of the output and of lse.
#pragma once
#include "sm90/accumulator.cuh"
#include "sm90/share.cuh"

template <class C>
struct Result {
  using Shared = Storage<C>;

  const ForwardParams& p;
  const Share<C>& share;
  Accumulator<C>& accumulator;
  typename Accumulator<C>::RowSoftmax& softmax;
  const Work& work = share.work;
  WeightSums weights = accumulator.finish(share.place.shared, softmax);

  // With C::stages_output, the copy engine goes on reading from the room of `queries`.
  DEVICE void deliver(typename Shared::Queries& queries) {
    if (Shared::CUTS && __builtin_expect(work.piece.joins != 0, false)) {
      const auto [slot, joins] = work.piece;
      if (joins == Piece::HANDED_OVER) return accumulator.hand_over(parcel(slot), softmax, weights);
      _Pragma("unroll 1") for (int at = slot - joins; at < slot; ++at) accumulator.join(parcel(at), softmax, weights);
    }
    normalize(share, softmax, weights, accumulator.sum);
    if constexpr (C::stages_output) start_storing(reinterpret_cast<typename Shared::Output&>(queries));
    else store_rows(share, accumulator.sum);
  }

 private:
  DEVICE auto parcel(int slot) const {
    return p.cuts.template parcel<4 * C::groups, Accumulator<C>::PARCEL_ITEMS>(slot, thread() / 32 - 4);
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
