// The two passes that make the quantized forms: of K, of V, of both, or of Q.
//
// `attn_statistics` tallies chunks of keys, and `attn_quantize` rounds one KEY_BLOCK. Queries, keys whose mean is
// given, and values that are FP8 already need only the second.
#include "attention/rotation.cuh"
#include "ptx/grid.cuh"
#include "quantize/statistics.cuh"

// As many blocks on a multiprocessor as leave each enough registers.
constexpr bool PREPARES = Config::norm || Config::rotary;
constexpr int TALLYING_BLOCKS = PREPARES ? 2 : WIDTH > 128 ? 3 : 4;
constexpr int ROUNDING_BLOCKS = WIDTH > 128 ? 1 : PREPARES ? 2 : WIDTH == 128 ? 3 : 4;

extern "C" __global__ void __launch_bounds__(THREADS, TALLYING_BLOCKS)
NAMED(attn_statistics)(const __grid_constant__ QuantizeParams p) {
  let_next_grid_start();
  const Part part(p, blockIdx.x, p.chunk_slots);
  if (part.span.length == 0 || part.index >= part.chunks()) return;
  if (part.of_values) {
    if constexpr (Config::value_width > 0) tally_chunk<true>(p, part, Tally<LOWEST>(), Tally<HIGHEST>());
  } else {
    if constexpr (Config::key_width > 0) tally_chunk<false>(p, part, Tally<MEAN>());
  }
}

// Each warp rotates 16 rows. For keys, the block then agrees on one scale.
template <class Reader>
DEVICE void quantize_keys(const QuantizeParams& p, const Part& part, const typename Reader::Block& block) {
  using Rotated = RotatedRows<PIECE_TYPE, Reader::STORED>;
  __shared__ __align__(16) float start[Reader::STORED], ranges[THREADS / 32];
  const int channel = threadIdx.x, warp = threadIdx.x / 32, key = 16 * warp + quad();
  if (channel < Reader::STORED) {
    float mean = 0;
    if (!Config::queries && channel < p.key_dim) {
      const i64 at = part.sequence_head(p) * p.key_dim + channel;
      mean = p.given_mean ? p.given_mean[at] : joined<MEAN>(p, part);
      if (part.index == 0) p.keys.mean[at] = mean;
    }
    start[channel] = -rotate_lanes(mean);
  }
  const int token = part.index * KEY_BLOCK + key;
  const bool counts[2] = {part.counts(p, token), part.counts(p, token + 8)};
  await_copies();
  __syncthreads();

  const uint4* row = &block[16 * warp + threadIdx.x % 16][threadIdx.x / 16 % 2];
  const Rotated rows([&](int b, u32(&a)[4]) { load_matrices(a, shared_address(row + 2 * b)); },
                     [&](int b) { return reinterpret_cast<const float4*>(start)[4 * b + threadIdx.x % 4]; });
  float range[2];
  UNROLL for (int r = 0; r < 2; ++r) range[r] = counts[r] ? rows.range(r) : Rotated::LEAST_RANGE;
  if constexpr (Config::queries) {
    range[0] = max_over<4>(range[0]), range[1] = max_over<4>(range[1]);
  } else {
    const float largest = max_over<32>(max_nan(range[0], range[1]));
    if (lane() == 0) ranges[warp] = largest;
    __syncthreads();
    range[0] = range[1] = max_over<THREADS / 32>(ranges[lane() % (THREADS / 32)]);
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    const bool exists = token + 8 * r < part.span.length;
    u32 words[Rotated::BLOCKS];
    const float scale = rows.template quantize<Config::code_type, Config::shares>(r, range[r], words, exists);
    if constexpr (Config::queries) {
      const i64 at = part.sequence_head(p) * part.span.rows + token + 8 * r;
      store_quad_row(p.keys.data + at * Reader::STORED, words, exists ? Rotated::BLOCKS : 0);
      if (exists && quad_lane() == 0) p.keys.scale[at] = scale;
    } else {
      store_quad_row(p.keys.data + (part.block(p) * KEY_BLOCK + key + 8 * r) * Reader::STORED, words);
      if (r == 0 && threadIdx.x == 0) p.keys.scale[part.block(p)] = scale;
    }
  }
}

// Each warp takes 8 channels at a time. A transposing load hands a thread its keys in KEY_ORDER.
template <class Reader>
DEVICE void quantize_values(const QuantizeParams& p, const Part& part, const typename Reader::Block& block) {
  __shared__ float centers[Reader::STORED], factors[Reader::STORED];
  if (const int channel = threadIdx.x; channel < Reader::STORED) {
    float center = 0, factor = 1, scale = p.v_descale ? p.v_descale[part.sequence_head(p)] : 1;
    if constexpr (Config::dtype != Dtype::e4m3) {
      const float lowest = joined<LOWEST>(p, part), highest = joined<HIGHEST>(p, part);
      if (lowest <= highest) center = fminf(fmaxf(0, lowest), highest);
      const float range = max_nan(max_nan(highest - center, center - lowest), SMALLEST_RANGE);
      factor = FP8_LIMIT / range, scale = range / FP8_LIMIT;
    }
    centers[channel] = center, factors[channel] = factor;
    if (part.index == 0 && channel < p.value_dim) {
      const i64 at = part.sequence_head(p) * p.value_dim + channel;
      p.values.center[at] = center, p.values.scale[at] = scale;
    }
  }
  await_copies();
  __syncthreads();

  const int token = part.index * KEY_BLOCK + 2 * quad_lane(), limit = part.span.length - token;
  for (int piece = threadIdx.x / 32; piece < Reader::PIECES; piece += THREADS / 32) {
    const int channel = 8 * piece + quad();
    const float center = centers[channel], factor = factors[channel];
    auto scaled = [&](float x, int key) {
      // A value that counts and is not finite has spoilt its channel's scale already, unless that was given.
      constexpr bool GIVEN = Config::dtype == Dtype::e4m3;
      const bool stored = !Config::shares || isfinite(x) || (GIVEN && part.counts(p, token + key));
      return key < limit && stored ? (x - center) * factor : 0;
    };
    u32 words[KEY_BLOCK / 16];
    UNROLL for (int first = 0; first < KEY_BLOCK; first += 32) {
      u32 pairs[4];
      load_matrices<true>(pairs, shared_address(&block[first + threadIdx.x % 32][piece]));
      UNROLL for (int half = 0; half < 2; ++half) {
        const int key = first + 16 * half;
        const float2 a = unpack<PIECE_TYPE>(pairs[2 * half]), b = unpack<PIECE_TYPE>(pairs[2 * half + 1]);
        words[key / 16] = pack_e4m3(scaled(a.x, key), scaled(a.y, key + 1), scaled(b.x, key + 8), scaled(b.y, key + 9));
      }
    }
    store_quad_row(p.values.data + (part.block(p) * Reader::STORED + channel) * KEY_BLOCK, words);
  }
}

template <bool VALUES>
DEVICE void quantize_block(const QuantizeParams& p, const Part& part) {
  using Reader = Source<VALUES>;
  extern __shared__ uint4 memory[];
  auto& block = *reinterpret_cast<typename Reader::Block*>(memory);
  const bool exists = part.index * KEY_BLOCK < part.span.length;
  if (exists) Reader{p, part}.start_loading(block);
  await_previous_grid();
  let_next_grid_start();
  if (!exists) return;
  if constexpr (VALUES) quantize_values<Reader>(p, part, block);
  else quantize_keys<Reader>(p, part, block);
}

extern "C" __global__ void __launch_bounds__(THREADS, ROUNDING_BLOCKS)
NAMED(attn_quantize)(const __grid_constant__ QuantizeParams p) {
  // Backwards, to meet what the first pass left in L2.
  const Part part(p, gridDim.x - 1 - blockIdx.x, p.block_slots);
  if (part.of_values) {
    if constexpr (Config::value_width > 0) quantize_block<true>(p, part);
  } else {
    if constexpr (Config::key_width > 0) quantize_block<false>(p, part);
  }
}
