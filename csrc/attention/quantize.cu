// The two passes that quantize K, and V too if its product is in FP8.
//
// `attn_statistics` reduces each chunk of a head's keys to K's share of the mean and V's range, by channel.
// `attn_quantize` joins the chunks, in a fixed order, and rounds one KEY_BLOCK. K's blocks precede V's in both grids.
#include "attention/problem.cuh"
#include "attention/rotation.cuh"
#include "ptx/grid.cuh"

constexpr int THREADS = 256, DIM = Config::head_dim;
constexpr int PIECES = DIM / 8;                    // 16-byte pieces in a row
constexpr int ROWS_AT_ONCE = THREADS / PIECES;

enum Statistic { MEAN, LOWEST, HIGHEST, STATISTICS };

struct QuantizeParams {
  Rows k, v;
  QuantizedKeys keys;
  QuantizedValues values;
  float* partials;  // (batch * heads, chunks, STATISTICS, DIM)
  int batch, heads, length, chunks;

  DEVICE float* partial(int batch_head, int chunk, Statistic statistic) const {
    return partials + ((i64(batch_head) * chunks + chunk) * STATISTICS + statistic) * DIM;
  }
};

// One of `parts` runs of a head's keys or values. Neighbouring blocks take neighbouring heads, as NHD stores them.
struct Part {
  int head, index, batch, batch_head;
  bool of_values;

  DEVICE Part(const QuantizeParams& p, u32 block, u32 parts) {
    head = block % p.heads, block /= p.heads;
    index = block % parts, block /= parts;
    of_values = Config::quantize_values && block >= p.batch;
    batch = of_values ? block - p.batch : block;
    batch_head = batch * p.heads + head;
  }
};

template <Statistic S>
DEVICE float neutral() { return S == MEAN ? 0 : S == LOWEST ? infinity() : -infinity(); }

template <Statistic S>
DEVICE float join(float a, float b) { return S == MEAN ? a + b : S == LOWEST ? min_nan(a, b) : max_nan(a, b); }

// One statistic of the eight channels that a thread reads.
template <Statistic S>
struct Tally {
  float channel[8];

  DEVICE Tally() { UNROLL for (int c = 0; c < 8; ++c) channel[c] = neutral<S>(); }

  DEVICE void add(uint4 piece, float weight = 1) {
    const u32 pairs[4] = {piece.x, piece.y, piece.z, piece.w};
    UNROLL for (int c = 0; c < 8; c += 2) {
      const float2 x = unpack<Config::dtype>(pairs[c / 2]);
      channel[c] = join<S>(channel[c], x.x * weight), channel[c + 1] = join<S>(channel[c + 1], x.y * weight);
    }
  }

  DEVICE void store(const QuantizeParams& p, const Part& part) {
    __shared__ __align__(16) float tallies[ROWS_AT_ONCE][DIM];
    UNROLL for (int c = 0; c < 8; ++c) tallies[threadIdx.x / PIECES][threadIdx.x % PIECES * 8 + c] = channel[c];
    __syncthreads();
    if (threadIdx.x >= DIM) return;
    float total = neutral<S>();
    UNROLL for (int row = 0; row < ROWS_AT_ONCE; ++row) total = join<S>(total, tallies[row][threadIdx.x]);
    p.partial(part.batch_head, part.index, S)[threadIdx.x] = total;
  }
};

template <class Visit>
DEVICE void for_each_piece(const QuantizeParams& p, const Rows& rows, const Part& part, Visit visit) {
  constexpr int IN_FLIGHT = 8;
  const int chunk_keys = ceil_div(p.length, p.chunks), end = min(p.length, (part.index + 1) * chunk_keys);
  for (int key = part.index * chunk_keys + threadIdx.x / PIECES; key < end; key += IN_FLIGHT * ROWS_AT_ONCE) {
    uint4 pieces[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      const char* row = rows.row(part.batch, part.head, min(key + i * ROWS_AT_ONCE, end - 1));
      pieces[i] = __ldg(reinterpret_cast<const uint4*>(row) + threadIdx.x % PIECES);
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      if (key + i * ROWS_AT_ONCE < end) visit(pieces[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) attn_statistics(const __grid_constant__ QuantizeParams p) {
  let_next_grid_start();
  const Part part(p, blockIdx.x, p.chunks);
  if (part.of_values) {
    Tally<LOWEST> lowest;
    Tally<HIGHEST> highest;
    for_each_piece(p, p.v, part, [&](uint4 piece) { lowest.add(piece), highest.add(piece); });
    lowest.store(p, part), highest.store(p, part);
  } else {
    Tally<MEAN> mean;
    const float share = 1.f / p.length;
    for_each_piece(p, p.k, part, [&](uint4 piece) { mean.add(piece, share); });
    mean.store(p, part);
  }
}

// The statistic of channel threadIdx.x over the whole head.
template <Statistic S>
DEVICE float joined(const QuantizeParams& p, const Part& part) {
  float total = neutral<S>();
  UNROLL for (int chunk = 0; chunk < Config::most_chunks; ++chunk) {
    total = join<S>(total, chunk < p.chunks ? p.partial(part.batch_head, chunk, S)[threadIdx.x] : neutral<S>());
  }
  return total;
}

// The spare piece in each row keeps a column's rows in different banks.
using Block = uint4[KEY_BLOCK][PIECES + 1];

// Each warp rotates 16 keys; the block then agrees on one scale.
DEVICE void quantize_keys(const QuantizeParams& p, const Part& part, const Block& block, i64 block_index, int keys) {
  __shared__ __align__(16) float start[DIM], ranges[THREADS / 32];
  const int channel = threadIdx.x, warp = threadIdx.x / 32;
  if (channel < DIM) {
    const float mean = joined<MEAN>(p, part);
    if (part.index == 0) p.keys.mean[i64(part.batch_head) * DIM + channel] = mean;
    start[channel] = -rotate_lanes(mean);
  }
  await_copies();
  __syncthreads();

  const uint4* row = &block[16 * warp + threadIdx.x % 16][threadIdx.x / 16 % 2];
  const RotatedRows<Config::dtype, DIM> rows(
      [&](int b, u32(&a)[4]) { load_matrices(a, shared_address(row + 2 * b)); },
      [&](int b) { return reinterpret_cast<const float4*>(start)[4 * b + threadIdx.x % 4]; });
  const int key = 16 * warp + quad();
  float range = max_over<32>(max_nan(key < keys ? rows.range(0) : 0, key + 8 < keys ? rows.range(1) : 0));
  if (lane() == 0) ranges[warp] = range;
  __syncthreads();
  range = max_over<THREADS / 32>(ranges[lane() % (THREADS / 32)]);

  UNROLL for (int r = 0; r < 2; ++r) {
    u32 words[DIM / 16];
    const float scale = rows.quantize(r, range, words, key + 8 * r < keys);
    store_quad_row(p.keys.data + (block_index * KEY_BLOCK + key + 8 * r) * DIM, words);
    if (r == 0 && threadIdx.x == 0) p.keys.scale[block_index] = scale;
  }
}

// Each warp takes 8 channels at a time. A transposing load hands a thread its keys in KEY_ORDER.
DEVICE void quantize_values(const QuantizeParams& p, const Part& part, const Block& block, i64 block_index, int keys) {
  __shared__ float centers[DIM], factors[DIM];
  if (const int channel = threadIdx.x; channel < DIM) {
    const float lowest = joined<LOWEST>(p, part), highest = joined<HIGHEST>(p, part);
    const float center = fminf(fmaxf(0, lowest), highest);
    const float range = max_nan(max_nan(highest - center, center - lowest), SMALLEST_RANGE);
    centers[channel] = center, factors[channel] = FP8_LIMIT / range;
    if (part.index == 0) {
      p.values.center[i64(part.batch_head) * DIM + channel] = center;
      p.values.scale[i64(part.batch_head) * DIM + channel] = range / FP8_LIMIT;
    }
  }
  await_copies();
  __syncthreads();

  const int limit = keys - 2 * quad_lane();
  for (int piece = threadIdx.x / 32; piece < PIECES; piece += THREADS / 32) {
    const int channel = 8 * piece + quad();
    const float center = centers[channel], factor = factors[channel];
    auto scaled = [&](float x, int key) { return key < limit ? (x - center) * factor : 0; };
    u32 words[KEY_BLOCK / 16];
    UNROLL for (int first = 0; first < KEY_BLOCK; first += 32) {
      u32 pairs[4];
      load_matrices<true>(pairs, shared_address(&block[first + threadIdx.x % 32][piece]));
      UNROLL for (int half = 0; half < 2; ++half) {
        const int key = first + 16 * half;
        const float2 a = unpack<Config::dtype>(pairs[2 * half]), b = unpack<Config::dtype>(pairs[2 * half + 1]);
        words[key / 16] = pack_e4m3(scaled(a.x, key), scaled(a.y, key + 1), scaled(b.x, key + 8), scaled(b.y, key + 9));
      }
    }
    store_quad_row(p.values.data + (block_index * DIM + channel) * KEY_BLOCK, words);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, DIM == 64 ? 4 : 3)
attn_quantize(const __grid_constant__ QuantizeParams p) {
  __shared__ Block block;
  const int blocks = ceil_div(p.length, KEY_BLOCK);
  // Backwards, to meet what the first pass left in L2.
  const Part part(p, gridDim.x - 1 - blockIdx.x, blocks);
  const int keys = min(KEY_BLOCK, p.length - part.index * KEY_BLOCK), piece = threadIdx.x % PIECES;
  const Rows& rows = part.of_values ? p.v : p.k;
  const char* source = rows.row(part.batch, part.head, part.index * KEY_BLOCK + threadIdx.x / PIECES) + 16 * piece;
  UNROLL for (int i = 0; i < KEY_BLOCK / ROWS_AT_ONCE; ++i, source += ROWS_AT_ONCE * rows.token_stride) {
    const int key = i * ROWS_AT_ONCE + threadIdx.x / PIECES;
    copy_async(&block[key][piece], source, key < keys);
  }
  await_previous_grid();
  let_next_grid_start();
  const i64 block_index = i64(part.batch_head) * blocks + part.index;
  if (part.of_values) quantize_values(p, part, block, block_index, keys);
  else quantize_keys(p, part, block, block_index, keys);
}
