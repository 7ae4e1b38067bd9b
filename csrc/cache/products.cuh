// A warp's products of 16 rows with one tile of keys or values in shared memory.
//
// Tiles of e4m3 are loaded as if each pair of channels were one 16-bit element, and widened in registers. That leaves
// a thread with channels 4t to 4t + 3 of every 16, where a 16-bit tile gives it 2t, 2t + 1, 2t + 8 and 2t + 9.
#pragma once
#include "cache/pieces.cuh"
#include "ptx/mma.cuh"

template <bool TRANSPOSED = false, class Tile>
DEVICE void load_square(u32 (&m)[4], Tile& tile, int row, int piece, u32 lane) {
  load_matrices<TRANSPOSED>(m, shared_address(tile.square(row, piece, lane)));
}

template <class Tile>
DEVICE void load_keys(u32 (&m)[4], Tile& tile, int row, int piece, u32 lane) {
  load_matrices(m, shared_address(tile.key_square(row, piece, lane)));
}

DEVICE void multiply(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  mma_16x8x16<PRODUCT_TYPE>(c[0], c[1], c[2], c[3], a, {b0, b1});
}

// Makes 16 rows of queries suit e4m3 keys: in fp16, and in the keys' order of channels. bf16 has the wider range, so
// each row is first scaled by a power of two, which `factor` undoes. For the whole block; one warp a row `writes`.
template <int DIM, class Tile>
DEVICE void match_fp8_keys(Tile& tile, int first_row, bool writes, float (&factor)[2]) {
  const u32 row = first_row + quad(), t = quad_lane();
  auto read = [&](int r, int step) {
    const uint2 words = reinterpret_cast<uint2*>(tile.piece(row + 8 * r, 2 * step + t / 2))[t % 2];
    const float2 low = unpack<Config::dtype>(words.x), high = unpack<Config::dtype>(words.y);
    return float4{low.x, low.y, high.x, high.y};
  };
  float gain[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    float largest = 0x1p-100f;
    UNROLL for (int step = 0; step < DIM / 16; ++step) {
      const float4 x = read(r, step);
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
    }
    const u32 shift = (__float_as_uint(max_over<4>(largest)) >> 23) - 14;  // with the exponent's bias
    gain[r] = __uint_as_float(254 - shift << 23), factor[r] *= __uint_as_float(shift << 23);
  }
  __syncthreads();
  UNROLL for (int i = 0; writes && i < DIM / 8; ++i) {
    const int r = i % 2, step = i / 2;
    const float4 x = read(r, step);
    __syncwarp();
    auto write = [&](int piece, float a, float b) {
      reinterpret_cast<u32*>(tile.piece(row + 8 * r, piece))[t] = narrow<Dtype::fp16>(a * gain[r], b * gain[r]);
    };
    write(2 * step, x.x, x.y), write(2 * step + 1, x.z, x.w);
  }
  __syncthreads();
}

template <int DIM, class Queries, class Keys>
DEVICE void add_scores(float (&scores)[TILE_KEYS / 2], Queries& queries, int first_row, Keys& keys, u32 lane) {
  UNROLL for (int step = 0; step < DIM / 16; step += 2) {
    u32 a[2][4], b[4];
    UNROLL for (int i = 0; i < 2; ++i) load_square(a[i], queries, first_row, 2 * (step + i), lane);
    UNROLL for (int key = 0; key < TILE_KEYS; key += 16) {
      UNROLL for (int i = 0; i < 2; ++i) {
        if (!FP8_CACHE || i == 0) load_keys(b, keys, key, FP8_CACHE ? step : 2 * (step + i), lane);
        UNROLL for (int half = 0; half < 2; ++half) {
          float* c = scores + key / 2 + 4 * half;
          if constexpr (FP8_CACHE) multiply(c, a[i], widen_e4m3(b[2 * half + i]), widen_e4m3(b[2 * half + i] >> 16));
          else multiply(c, a[i], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }
}

DEVICE void store_floats(float* at, const float (&x)[2]) { *reinterpret_cast<float2*>(at) = {x[0], x[1]}; }
DEVICE void store_floats(float* at, const float (&x)[4]) { *reinterpret_cast<float4*>(at) = {x[0], x[1], x[2], x[3]}; }

// The weighted sum of DIM channels of the values.
template <int DIM>
struct ValueSums {
  float sum[DIM / 2] = {};

  template <class Values>
  DEVICE void add(const u32 (&weights)[TILE_KEYS / 4], Values& values, int first_channel, u32 lane) {
    constexpr int PIECE = 16 / bytes_of(Config::cache_type);  // channels
    UNROLL for (int key = 0; key < TILE_KEYS; key += 16) {
      const u32 a[4] = {weights[key / 4], weights[key / 4 + 1], weights[key / 4 + 2], weights[key / 4 + 3]};
      UNROLL for (int channel = 0; channel < DIM; channel += 2 * PIECE) {
        u32 b[4];
        load_square<true>(b, values, key, (first_channel + channel) / PIECE, lane);
        UNROLL for (int i = 0; i < 2; ++i) {
          float* c = sum + (channel + i * PIECE) / 2;
          if constexpr (FP8_CACHE) {
            // From two keys with two channels each, to two channels with two keys each.
            const u32 early = __byte_perm(b[2 * i], 0, 0x3120), late = __byte_perm(b[2 * i + 1], 0, 0x3120);
            multiply(c, a, widen_e4m3(early), widen_e4m3(late));
            multiply(c + 4, a, widen_e4m3(early >> 16), widen_e4m3(late >> 16));
          } else {
            multiply(c, a, b[2 * i], b[2 * i + 1]);
          }
        }
      }
    }
  }

  DEVICE void rescale(const float (&decay)[2]) {
    UNROLL for (int i = 0; i < DIM / 2; ++i) sum[i] *= decay[row_of(i)];
  }

  // Calls write(channel, sums) for each run of adjacent channels that the thread has of row r, below `count`.
  template <class Write>
  DEVICE void for_each_run(int r, int count, Write write) const {
    constexpr int RUN = FP8_CACHE ? 4 : 2;
    const int first = RUN * quad_lane();
    UNROLL for (int channel = 0; channel < DIM; channel += 4 * RUN) {
      const float* x = sum + channel / 2 + 2 * r;
      float run[RUN];
      UNROLL for (int c = 0; c < RUN; ++c) run[c] = FP8_CACHE ? x[c % 2 * 4 + c / 2] : x[c];
      if (channel < count) write(first + channel, run);
    }
  }
};
