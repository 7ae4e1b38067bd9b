// What the forward kernel is given, and what it keeps in shared memory.
#pragma once
#include "attention/tile.cuh"
#include "attention/work.cuh"

struct Operands {
  Rows q, k, v;  // of the quantized forms' data, where those are in use
};
struct ForwardParams : Operands, CallParams {};

// Of a quad's two rows, if the keys are quantized.
struct alignas(16) QueryNotes {
  float scales[2];       // of their products
  float mean_scores[2];  // scale * q . mean(k)
};

template <class C>
struct Storage : Features<C> {
  using Features<C>::FP8_VALUES;
  static constexpr int WARP_ROWS = 16 * C::bands, WARPS = C::groups * GROUP_ROWS / WARP_ROWS, THREADS = 32 * WARPS;
  // bf16 values have to become fp16 before they can be summed in it. Each key gets a scale.
  static constexpr bool SCALED_VALUES = C::fp16_sums && C::value_type == Dtype::bf16;

  using Keys = Tile<C::keys, C::head_dim, bytes_of(C::score_type)>;
  // FP8 values are transposed.
  using Values = Tile<FP8_VALUES ? C::value_dim : C::keys, FP8_VALUES ? C::keys : C::value_dim,
                      bytes_of(C::value_type)>;

  Keys keys[C::stages];
  Values values[C::stages];
  // Each thread's own A fragments.
  uint4 queries[C::queries_in_registers ? 1 : C::bands * Features<C>::QUERY_STEPS * THREADS];
  alignas(16) char mask_rows[WARPS * C::bands][Features<C>::MASK_BAND_BYTES];
  alignas(16) float value_scales[C::stages][SCALED_VALUES ? C::keys : 1];
  QueryNotes notes[C::quantized_keys ? C::groups * GROUP_ROWS / 2 : 1];
  alignas(16) KeyTiles key_tiles[WARPS];
  Work work;
  const char *first_key, *first_value;  // of the sequence, unless it lies in a cache
  const float* key_scales;
};

// Of one of a warp's bands, as Band takes it.
template <class C>
struct Place {
  Storage<C>& shared;
  int band;

  DEVICE int first_row() const { return 16 * band; }
  DEVICE int own_row() const { return 16 * band + quad(); }
  DEVICE QueryNotes& notes() const {
    const u32 index = thread();
    return shared.notes[(index / 32 * C::bands + band) * 8 + index % 32 / 4];
  }
  DEVICE float& mean_score(int r) const { return notes().mean_scores[r]; }
  DEVICE char* mask_room() const { return shared.mask_rows[thread() / 32 * C::bands + band]; }
};
