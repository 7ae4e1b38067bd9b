// What a forward kernel of any family is given, besides its operands.
#pragma once
#include "attention/cuts.cuh"
#include "attention/dropout.cuh"
#include "attention/mask.cuh"
#include "attention/quantized.cuh"
#include "attention/schedule.cuh"
#include "attention/terms.cuh"
#include "cache/pages.cuh"

// Pointers that a call has no use for are null.
struct CallParams {
  QuantizedKeys keys;
  QuantizedValues values;
  Rows out;
  float *lse, *remainder;
  const float* query_scales;
  Schedule schedule;
  Cuts cuts;
  Problem problem;
  Terms terms;
  Dropout dropout;
  Mask mask;
  Cache cache;
};

// What follows from a variant's Config.
template <class C>
struct Features {
  static constexpr bool FP8_VALUES = C::value_type == Dtype::e4m3, MASK = C::mask_type != Dtype::none;
  static constexpr bool CACHE = C::cache_type != Dtype::none;
  static constexpr bool INTEGER_SCORES = C::score_type == Dtype::int8 && !C::softcap && !C::alibi;
  static constexpr bool CUTS = HOPPER && !C::packed && !CACHE;
  static constexpr bool DESCALES = C::query_type == Dtype::e4m3 || C::cache_type == Dtype::e4m3;
  static constexpr bool STAGED_QUERIES = C::query_type == Dtype::int8;
  static constexpr int QUERY_STEPS = C::head_dim * bytes_of(C::score_type) / 32;
  static constexpr int MASK_BAND_ROWS = C::key_mask ? 1 : 16;
  static constexpr int MASK_BAND_BYTES = C::mask_copy_bytes ? MASK_BAND_ROWS * C::keys * bytes_of(C::mask_type) : 1;
};
