// K's mean and V's range, by channel: first of each chunk of a head's keys, then of them all, in a fixed order.
#pragma once
#include "quantize/source.cuh"

template <Statistic S>
DEVICE float neutral() { return S == MEAN ? 0 : S == LOWEST ? infinity() : -infinity(); }

template <Statistic S>
DEVICE float join(float a, float b) { return S == MEAN ? a + b : S == LOWEST ? min_nan(a, b) : max_nan(a, b); }

// One statistic of the eight channels that a thread reads.
template <Statistic S>
struct Tally {
  using Reader = Source<S != MEAN>;

  float channel[8];

  DEVICE Tally() { UNROLL for (int c = 0; c < 8; ++c) channel[c] = neutral<S>(); }

  DEVICE void add(const float (&x)[8], float share) {
    UNROLL for (int c = 0; c < 8; ++c) {
      channel[c] = S == MEAN ? fmaf(x[c], share, channel[c]) : join<S>(channel[c], x[c]);
    }
  }

  DEVICE void store(const Reader& source) {
    __shared__ __align__(16) float tallies[Reader::ROWS_AT_ONCE][8 * Reader::LANES];
    UNROLL for (int c = 0; c < 8; ++c) tallies[source.row][8 * source.piece + c] = channel[c];
    __syncthreads();
    if (threadIdx.x >= Reader::STORED) return;
    float total = neutral<S>();
    UNROLL for (int row = 0; row < Reader::ROWS_AT_ONCE; ++row) total = join<S>(total, tallies[row][threadIdx.x]);
    source.part.partial(source.p, source.part.index, S)[threadIdx.x] = total;
  }
};

template <bool VALUES, class... Tallies>
DEVICE void tally_chunk(const QuantizeParams& p, const Part& part, Tallies... tallies) {
  constexpr int IN_FLIGHT = Source<VALUES>::PLAIN && !Config::shares ? 8 : 4, STEP = Source<VALUES>::ROWS_AT_ONCE;
  const Source<VALUES> source{p, part};
  const int chunk_keys = ceil_div(part.span.rows, part.chunks());
  const int end = min(part.span.length, (part.index + 1) * chunk_keys);
  const float even_share = 1.f / part.span.length;
  for (int first = part.index * chunk_keys; first < end; first += IN_FLIGHT * STEP) {
    auto key = [&](int i) { return first + source.row + i * STEP; };
    uint4 pieces[IN_FLIGHT];
    float shares[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      const int at = min(key(i), end - 1);
      pieces[i] = source.load(at), shares[i] = Config::shares ? part.share(p, at) : even_share;
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      float x[8];
      unpack<PIECE_TYPE>(source.prepared(pieces[i], key(i)), x);
      if (key(i) < end && (!Config::shares || shares[i] > 0)) (tallies.add(x, shares[i]), ...);
    }
  }
  (tallies.store(source), ...);
}

// The statistic of channel threadIdx.x over the whole head.
template <Statistic S>
DEVICE float joined(const QuantizeParams& p, const Part& part) {
  const float* first = part.partial(p, 0, S) + threadIdx.x;
  float total = neutral<S>();
  UNROLL for (int chunk = 0; chunk < Config::most_chunks; ++chunk) {
    total = join<S>(total, chunk < part.chunks() ? first[chunk * STATISTICS * WIDTH] : neutral<S>());
  }
  return total;
}
