// How a tile of Q, K or V is rounded. A form lives in shared memory, where `prepare` leaves what each channel needs.
#pragma once
#include "attention/rotation.cuh"
#include "quantize/statistics.cuh"

// Each warp rotates and rounds the rows that it loaded, as the attention kernel would.
template <int STORED>
struct QueryForm {
  using Statistic = Mean;
  using Reader = Source<false, STORED>;

  DEVICE void prepare(const QuantizeParams&, const Part&, int, u32) {}

  DEVICE void round(const QuantizeParams& p, const Part& part, typename Reader::Tile& tile, int index) {
    using Rotated = RotatedRows<PIECE_TYPE, STORED>;
    const int first = thread() / 32 * 16;
    __syncwarp();
    const uint4* row = &tile[first + lane() % 16][lane() / 16];
    const Rotated rows([&](int b, u32(&a)[4]) { load_matrices(a, shared_address(row + 2 * b)); },
                       [](int) { return float4{}; });
    UNROLL for (int r = 0; r < 2; ++r) {
      const int token = index * KEY_BLOCK + first + quad() + 8 * r;
      const i64 at = part.sequence_head(p) * part.span.rows + token;
      u32 words[Rotated::BLOCKS];
      const float scale = rows.template quantize<Config::code_type>(r, max_over<4>(rows.range(r)), words);
      store_quad_row(p.keys.data + at * STORED, words, token < part.span.length ? Rotated::BLOCKS : 0);
      if (token < part.span.length && quad_lane() == 0) p.keys.scale[at] = scale;
    }
  }
};

// Each warp rotates the rows that it loaded, and the block agrees on one scale.
//
// The rotation is that of RotatedRows, in two thirds of the instructions, for which a call waits. The tensor cores mix
// 32 channels, and the last sums and differences are taken only as they are scaled: the larger is |a| + |b| in size.
template <int STORED>
struct KeyForm {
  using Statistic = Mean;
  using Reader = Source<false, STORED>;
  using Rotation = RotatedRows<PIECE_TYPE, STORED>;
  using Rows = float[2][STORED / 16][4];  // as in RotatedRows
  static constexpr int BLOCKS = Rotation::BLOCKS, LAST_STEP = Rotation::MIXED / 32;
  static constexpr float LIMIT = Config::code_type == Dtype::int8 ? INT8_LIMIT : FP8_LIMIT;

  float4 starts[BLOCKS][2][4];  // of each product's sums, by lane of the quad: what takes the mean away
  u32 ranges[2][WARPS];         // of even tiles and of odd ones

  DEVICE void prepare(const QuantizeParams& p, const Part& part, int channel, u32 tally) {
    float mean = 0;
    if (channel < p.key_dim) {
      const i64 at = part.sequence_head(p) * p.key_dim + channel;
      mean = p.given_mean ? p.given_mean[at] : __uint_as_float(tally);
      if (part.first_tile == 0) p.keys.mean[at] = mean;
    }
    const float own = rotate_lanes(channel / 16 % 4 == 3 ? mean : -mean);
    float* start = &starts[channel / 16][channel / 2 % 2][channel / 4 % 4].x + channel % 2;
    start[0] = start[2] = __shfl_xor_sync(WHOLE_WARP, own, 16) + (channel & 16 ? -own : own);
  }

  DEVICE void round(const QuantizeParams& p, const Part& part, typename Reader::Tile& tile, int index) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const Run keys = part.keys_from(p, index * KEY_BLOCK + 16 * warp + lane / 4);
    auto* rows = &tile[16 * warp];
    Rows x;
    __syncwarp();
    rotate(shared_address(&rows[lane % 16][lane / 16]), x);

    u32 largest = __float_as_uint(Rotation::LEAST_RANGE);
    UNROLL for (int r = 0; r < 2; ++r) largest = max(largest, range_of(x[r]) & -u32(keys.counts(8 * r)));
    ranges[index & 1][warp] = __reduce_max_sync(WHOLE_WARP, largest);
    __syncthreads();
    const float range = __uint_as_float(__reduce_max_sync(WHOLE_WARP, ranges[index & 1][lane % WARPS]));

    // The codes take the rows' place, from where they are stored in whole lines.
    UNROLL for (int r = 0; r < 2; ++r) {
      const float factor = keys.has(8 * r) ? __fdividef(LIMIT, range) : 0;
      UNROLL for (int b = 0; b < BLOCKS; b += 4) {
        u32 words[4];
        UNROLL for (int i = 0; i < 4; ++i) words[i] = codes(x[r], b + i, range, factor);
        store_matrices(shared_address(&rows[8 * r + lane % 8][b + lane / 8]), words);
      }
    }
    __syncwarp();
    const i64 slot = part.tile_slot(p, index);
    if (threadIdx.x == 0) p.keys.scale[slot] = range * (Rotation::UNIT / LIMIT);
    uint4* stored = reinterpret_cast<uint4*>(p.keys.data) + (slot * KEY_BLOCK + 16 * warp) * BLOCKS;
    UNROLL for (int i = 0; i < BLOCKS / 2; ++i) {
      const u32 at = 32 * i + lane;
      stored[at] = rows[at / BLOCKS][at % BLOCKS];
    }
    __syncwarp();
  }

 private:
  // All but the last step.
  DEVICE void rotate(u32 row, Rows& x) const {
    const u32 l = threadIdx.x % 32;
    const u32 factor[2][2] = {{factor_word<PIECE_TYPE, 0, 0>(l), factor_word<PIECE_TYPE, 0, 1>(l)},
                              {factor_word<PIECE_TYPE, 1, 0>(l), factor_word<PIECE_TYPE, 1, 1>(l)}};
    UNROLL for (int first = 0; first < BLOCKS; first += 2) {
      u32 a[2][4];
      load_matrices(a[0], row + 32 * first), load_matrices(a[1], row + 32 * first + 32);
      UNROLL for (int b = first; b < first + 2; ++b) {
        const u32 signs = b % 4 == 1 || b % 4 == 2 ? 0x80008000 : 0;
        UNROLL for (int half = 0; half < 2; ++half) {
          float *upper = x[0][b] + 2 * half, *lower = x[1][b] + 2 * half;
          const float4 start = starts[b][half][l % 4];
          upper[0] = start.x, upper[1] = start.y, lower[0] = start.z, lower[1] = start.w;
          const u32 second[2] = {factor[half][0] ^ signs, factor[half][1] ^ signs};
          mma_16x8x16<PIECE_TYPE>(upper[0], upper[1], lower[0], lower[1], a[0], factor[half]);
          mma_16x8x16<PIECE_TYPE>(upper[0], upper[1], lower[0], lower[1], a[1], second);
        }
      }
    }
    UNROLL for (int c = 0; LAST_STEP > 2 && c < 4 * BLOCKS; ++c) {
      UNROLL for (int r = 0; !(c / 4 & 2) && r < 2; ++r) {
        const float a = x[r][c / 4][c % 4], b = x[r][c / 4 + 2][c % 4];
        x[r][c / 4][c % 4] = a + b, x[r][c / 4 + 2][c % 4] = a - b;
      }
    }
  }

  // Floats with no sign are ordered as their bits are, and NaN comes last.
  static DEVICE u32 range_of(const float (&x)[BLOCKS][4]) {
    u32 largest = 0;
    UNROLL for (int c = 0; c < 4 * BLOCKS; ++c) {
      const float size = fabsf(x[c / 4][c % 4]) + fabsf(x[c / 4 ^ LAST_STEP][c % 4]);
      if (!(c / 4 & LAST_STEP)) largest = max(largest, __float_as_uint(size));
    }
    return largest;
  }

  static DEVICE u32 codes(const float (&x)[BLOCKS][4], int block, float range, float factor) {
    float y[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float a = x[block & ~LAST_STEP][i], b = (block & LAST_STEP ? -1 : 1) * x[block | LAST_STEP][i];
      if constexpr (!Config::shares) y[i] = fmaf(b, factor, a * factor);
      else y[i] = isfinite(a + b) ? fminf(fmaxf(a + b, -range), range) * factor : 0;
    }
    return Config::code_type == Dtype::int8 ? pack_nearest(y[0], y[1], y[2], y[3]) : pack_e4m3(y[0], y[1], y[2], y[3]);
  }
};

// Each warp takes 8 channels at a time.
template <int STORED>
struct ValueForm {
  using Statistic = Range;
  using Reader = Source<true, STORED>;
  static constexpr bool GIVEN = Config::dtype == Dtype::e4m3;

  float centers[STORED], factors[STORED];

  DEVICE void prepare(const QuantizeParams& p, const Part& part, int channel, u32 tally) {
    float center = 0, factor = 1, scale = p.v_descale ? p.v_descale[part.sequence_head(p)] : 1;
    if constexpr (!GIVEN) {
      const float highest = unpack<PIECE_TYPE>(tally).x, lowest = -unpack<PIECE_TYPE>(tally).y;
      if (lowest <= highest) center = fminf(fmaxf(0, lowest), highest);
      const float range = max_nan(max_nan(highest - center, center - lowest), SMALLEST_RANGE);
      factor = FP8_LIMIT / range, scale = range / FP8_LIMIT;
    }
    centers[channel] = center, factors[channel] = factor;
    if (part.first_tile == 0 && channel < p.value_dim) {
      const i64 at = part.sequence_head(p) * p.value_dim + channel;
      p.values.center[at] = center, p.values.scale[at] = scale;
    }
  }

  DEVICE void round(const QuantizeParams& p, const Part& part, typename Reader::Tile& tile, int index) {
    __syncthreads();
    UNROLL for (int first = 0; first < STORED; first += 8 * WARPS) {
      const int channel = first + threadIdx.x / 4;
      const float center = centers[channel], factor = factors[channel];
      const Columns columns(p, part, tile, index, channel / 8);
      float scaled[KEY_BLOCK / 4], *y = scaled;
      columns.each([&](int, float x) { *y++ = (x - center) * factor; });
      if (y = scaled; !columns.all_count) {
        // A value that counts and is not finite has spoilt its channel's scale already, unless that was given.
        columns.each([&](int key, float x) {
          const bool is_stored = !Config::shares || isfinite(x) || (GIVEN && columns.keys.counts(key));
          *y = is_stored & columns.keys.has(key) ? *y : 0, ++y;
        });
      }
      u32 words[KEY_BLOCK / 16];
      y = scaled;
      UNROLL for (u32& word : words) word = pack_e4m3(y[0], y[1], y[2], y[3]), y += 4;
      store_quad_row(p.values.data + (part.tile_slot(p, index) * STORED + channel) * KEY_BLOCK, words);
    }
    __syncthreads();
  }
};
