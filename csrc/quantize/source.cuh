// Reads Q, K or V, eight channels a thread. A staged Q or K can be normalized and turned on the way.
#pragma once
#include "attention/rotary.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"
#include "quantize/parts.cuh"

// The type of the pieces that a Source gives.
constexpr Dtype PIECE_TYPE = Config::dtype == Dtype::e4m3 ? Dtype::fp16 : Config::dtype;

// Copies 16-byte pieces to places in shared memory that lie at fixed offsets from the first.
struct ColumnCopier {
  uint4* shared;
  u32 first;
  u64 policy;

  // ptxas 13.0 makes an illegal instruction of a copy with a policy if it can split a uniform term off the shared
  // address. The `max`, which changes nothing, hides that term.
  DEVICE ColumnCopier(uint4* shared, bool once) : shared(shared), first(max(shared_address(shared), lane() % 2)) {
    if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }

  DEVICE void copy_or_clear(u32 offset, const void* global, bool valid) const {
    if (!HOPPER) return ::copy_or_clear<16, false>(shared + offset / 16, global, valid);
    asm volatile("{.reg .pred no; setp.eq.u32 no, %2, 0;"
                 "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, no, %3;}"
                 ::"r"(first + offset), "l"(global), "r"(u32(valid)), "l"(policy) : "memory");
  }
};

template <bool VALUES, int WIDTH>
struct Source {
  static constexpr int STORED = WIDTH, PIECES = STORED / 8;
  static constexpr int LANES = PIECES > 16 ? 32 : PIECES;  // for one row
  static constexpr int WARP_ROWS = KEY_BLOCK / WARPS, STEP = 32 / LANES, STEPS = WARP_ROWS / STEP;
  static constexpr bool PLAIN = Config::dtype != Dtype::e4m3 && !Config::norm && !Config::rotary;

  // The spare piece in each row keeps a column's rows in different banks.
  using Tile = uint4[KEY_BLOCK][PIECES + 1];

  const QuantizeParams& p;
  const Part& part;
  const int dim = VALUES ? p.value_dim : p.key_dim, piece = thread() % LANES;

  // Each warp brings a run of rows, which have arrived after await_copies. What is read `once` is first to leave L2.
  DEVICE void start_loading(Tile& tile, int index, bool once) const {
    const int row = thread() / 32 * WARP_ROWS + lane() / LANES, key = index * KEY_BLOCK + row;
    if constexpr (PLAIN) {
      if (piece >= PIECES) return;
      const int rows = 8 * piece < dim ? part.span.length - key : 0;
      const ColumnCopier copier(&tile[row][piece], once);
      const char* source = address(key);
      UNROLL for (int i = 0; i < STEPS; ++i, source += STEP * (VALUES ? p.v : p.k).token_stride) {
        copier.copy_or_clear(i * STEP * sizeof(tile[0]), source, i * STEP < rows);
      }
    } else {
      uint4 loaded[STEPS];
      UNROLL for (int i = 0; i < STEPS; ++i) loaded[i] = load(key + i * STEP);
      UNROLL for (int i = 0; i < STEPS; ++i) {
        const uint4 ready = prepared(loaded[i], key + i * STEP);
        if (piece < PIECES) tile[row + i * STEP][piece] = ready;
      }
    }
  }

 private:
  // Keys past the sequence's end, and channels past the last, are zero.
  DEVICE uint4 load(int key) const {
    if (!exists(key)) return {};
    if constexpr (Config::dtype != Dtype::e4m3) return __ldg(reinterpret_cast<const uint4*>(address(key)));
    const ushort4 pairs = __ldg(reinterpret_cast<const ushort4*>(address(key)));
    return {widen_e4m3(pairs.x), widen_e4m3(pairs.y), widen_e4m3(pairs.z), widen_e4m3(pairs.w)};
  }

  // For the whole warp.
  DEVICE uint4 prepared(uint4 loaded, int key) const {
    if constexpr (!Config::norm && !Config::rotary) return loaded;
    float x[8];
    unpack<PIECE_TYPE>(loaded, x);
    if constexpr (Config::norm) normalize(x);
    if constexpr (Config::rotary) turn(x, min(key, part.span.length - 1));
    auto pair = [&](int c) { return pack<PIECE_TYPE>(x[c], x[c + 1]); };
    return exists(key) ? uint4{pair(0), pair(2), pair(4), pair(6)} : uint4{};
  }

  DEVICE bool exists(int key) const { return key < part.span.length && 8 * piece < dim; }

  DEVICE const char* address(int key) const {
    return (VALUES ? p.v : p.k).row(part.batch, part.head, part.span.start + key) + 8 * bytes_of(Config::dtype) * piece;
  }

  template <int COUNT>
  static DEVICE void load_floats(const float* source, float (&x)[COUNT]) {
    UNROLL for (int c = 0; c < COUNT; c += 4) {
      const float4 four = __ldg(reinterpret_cast<const float4*>(source + c));
      x[c] = four.x, x[c + 1] = four.y, x[c + 2] = four.z, x[c + 3] = four.w;
    }
  }

  DEVICE void normalize(float (&x)[8]) const {
    float squares = 0, weight[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    UNROLL for (int c = 0; c < 8; ++c) squares = fmaf(x[c], x[c], squares);
    const float factor = rsqrtf(fmaf(sum_over<LANES>(squares), 1.f / dim, p.norm_eps));
    if (p.norm_weight.data && 8 * piece < dim) load_floats(p.norm_weight.row(0, part.head) + 8 * piece, weight);
    UNROLL for (int c = 0; c < 8; ++c) x[c] = x[c] * factor * weight[c];
  }

  DEVICE void turn(float (&x)[8], int key) const {
    const Pairing<Config::interleaved> pairing(piece, p.rotary_dim);
    float other[8], cos[pairing.ANGLES], sin[pairing.ANGLES];
    UNROLL for (int c = 0; !Config::interleaved && c < 8; ++c) {
      other[c] = __shfl_sync(WHOLE_WARP, x[c], pairing.partner, LANES);
    }
    if (8 * piece >= p.rotary_dim) return;
    load_floats(p.cos.row(part.batch, key) + pairing.first_angle, cos);
    load_floats(p.sin.row(part.batch, key) + pairing.first_angle, sin);
    pairing.turn(x, other, cos, sin);
  }
};
