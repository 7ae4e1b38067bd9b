// K's mean and V's range, by channel: of a tile, and then of all of a head's chunks. A tally of either is one word.
#pragma once
#include "quantize/source.cuh"

// Eight channels of a tile, read by a warp. Quad g has channel g, and its lanes have the keys in KEY_ORDER.
struct Columns {
  static constexpr int PAIRS = KEY_BLOCK / 8;

  u32 pairs[PAIRS];
  const Run keys;  // from this thread's first on
  const bool all_count;

  template <class Tile>
  DEVICE Columns(const QuantizeParams& p, const Part& part, const Tile& tile, int index, int piece)
      : keys(part.keys_from(p, index * KEY_BLOCK + 2 * (threadIdx.x % 4))), all_count(part.all_count(index)) {
    UNROLL for (int i = 0; i < PAIRS; i += 4) {
      load_matrices<true>(reinterpret_cast<u32(&)[4]>(pairs[i]), shared_address(&tile[8 * i + lane()][piece]));
    }
  }

  // Calls visit(key, x) for each of this thread's elements.
  template <class Visit>
  DEVICE void each(Visit visit) const {
    UNROLL for (int i = 0; i < PAIRS; ++i) {
      const float2 x = unpack<PIECE_TYPE>(pairs[i]);
      visit(8 * i, x.x), visit(8 * i + 1, x.y);
    }
  }
};

struct Mean {
  static DEVICE u32 neutral() { return 0; }
  static DEVICE u32 join(u32 a, u32 b) { return __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); }

  static DEVICE u32 of(const Part& part, const Columns& columns) {
    float sums[4] = {};
    if constexpr (Config::shares) {
      columns.each([&](int key, float x) {
        const float share = columns.keys.share(key);
        sums[0] = share > 0 ? fmaf(x, share, sums[0]) : sums[0];
      });
      return __float_as_uint(sum_over<4>(sums[0]));
    } else {
      // The tensor cores take the tile's mean, which unlike its sum cannot overflow.
      const u32 weight = pack<PIECE_TYPE>(1.f / KEY_BLOCK, 1.f / KEY_BLOCK);
      UNROLL for (int i = 0; i < Columns::PAIRS; i += 4) {
        const u32* a = columns.pairs + i;
        mma_16x8x16<PIECE_TYPE>(sums[0], sums[1], sums[2], sums[3], {a[0], a[1], a[2], a[3]}, {weight, weight});
      }
      return __float_as_uint(__fmul_rn(sums[0] + sums[2], __fdividef(KEY_BLOCK, part.span.length)));
    }
  }
};

// The highest value and the negative of the lowest, as a pair of 16-bit floats.
struct Range {
  static DEVICE u32 neutral() { return narrow<PIECE_TYPE>(-infinity(), -infinity()); }
  static DEVICE u32 join(u32 a, u32 b) { return max_pairs<PIECE_TYPE>(a, b); }

  static DEVICE u32 of(const Part& part, const Columns& columns) {
    u32 range = neutral();
    if (columns.all_count) {
      u32 high = columns.pairs[0], low = high;
      UNROLL for (int i = 1; i < Columns::PAIRS; ++i) {
        high = max_pairs<PIECE_TYPE>(high, columns.pairs[i]), low = min_pairs<PIECE_TYPE>(low, columns.pairs[i]);
      }
      low ^= 0x80008000;
      range = join(__byte_perm(high, low, 0x5410), __byte_perm(high, low, 0x7632));
    } else {
      columns.each([&](int key, float x) {
        range = columns.keys.counts(key) ? join(range, narrow<PIECE_TYPE>(x, -x)) : range;
      });
    }
    UNROLL for (int step = 1; step < 4; step *= 2) range = join(range, __shfl_xor_sync(WHOLE_WARP, range, step));
    return range;
  }
};

// Adds up a part's tiles, which come in order, and stores the tallies of each chunk.
template <class Statistic, int STORED>
struct Tally {
  static constexpr int CHANNELS = 8 * WARPS;  // that the block takes at once

  u32 chunk, words[STORED / CHANNELS];

  DEVICE Tally(const Part& part) : chunk(part.first_chunk) { clear(); }

  template <class Tile>
  DEVICE void add(const QuantizeParams& p, const Part& part, const Tile& tile, int index) {
    UNROLL for (int i = 0; i < STORED / CHANNELS; ++i) {
      const Columns columns(p, part, tile, index, i * WARPS + thread() / 32);
      words[i] = Statistic::join(words[i], Statistic::of(part, columns));
    }
    if (index + 1 < part.start_of(chunk + 1)) return;
    u32* stored = part.tallies(p, chunk++) + thread() / 4;
    UNROLL for (int i = 0; i < STORED / CHANNELS; ++i) {
      if (quad_lane() == 0) stored[i * CHANNELS] = words[i];
    }
    clear();
  }

 private:
  DEVICE void clear() { UNROLL for (u32& word : words) word = Statistic::neutral(); }
};

// The statistic of channel threadIdx.x over the whole head, if there is such a channel. For the whole block.
template <class Statistic, int STORED>
DEVICE u32 joined(const QuantizeParams& p, const Part& part) {
  // A lane takes four channels of every ROWS-th chunk.
  constexpr int COLUMNS = STORED == 64 ? 2 : STORED == 128 ? 4 : 8, ROWS = 32 / COLUMNS;
  __shared__ __align__(16) u32 totals[WARPS * COLUMNS * 4];
  const int row = lane() / COLUMNS, column = thread() / 32 * COLUMNS + lane() % COLUMNS;
  const uint4* first = reinterpret_cast<const uint4*>(part.tallies(p, row)) + column;
  const u32 none = Statistic::neutral();
  uint4 loaded[Config::most_chunks / ROWS];
  UNROLL for (int i = 0; i < Config::most_chunks / ROWS; ++i) {
    const bool exists = row + i * ROWS < part.head_chunks && 4 * column < STORED;
    loaded[i] = exists ? first[i * ROWS * FORMS * WIDTH / 4] : uint4{none, none, none, none};
  }
  UNROLL for (int c = 0; c < 4; ++c) {
    u32 total = none;
    UNROLL for (const uint4& four : loaded) total = Statistic::join(total, (&four.x)[c]);
    UNROLL for (int step = COLUMNS; step < 32; step *= 2) {
      total = Statistic::join(total, __shfl_xor_sync(WHOLE_WARP, total, step));
    }
    totals[4 * column + c] = total;
  }
  __syncthreads();
  return totals[threadIdx.x % STORED];
}
