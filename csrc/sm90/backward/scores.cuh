// From a thread's products to P and dS. The tiles are transposed: a thread has two keys, and 2 of every 8 queries.
#pragma once
#include "sm90/backward/storage.cuh"

constexpr int SCORES = QUERIES / 2, WORDS = SCORES / 2;

DEVICE void pack_words(const u32 (&tile)[SCORES], u32 (&words)[WORDS]) {
  UNROLL for (int w = 0; w < WORDS; ++w) {
    words[w] = narrow<Config::dtype>(__uint_as_float(tile[2 * w]), __uint_as_float(tile[2 * w + 1]));
  }
}

template <class Facts>
struct Scores {
  const BackwardParams& p;
  const Job& job;
  const Facts* facts;
  const int first_query, key;  // the latter is the thread's first
  const u32 column = 2 * quad_lane();

  // Replaces the products of Q and K by P, negated where dropout drops it. Under softcap they become P times the
  // cap's slope, and P itself is left in `weights` at once.
  DEVICE void weigh(u32 (&tile)[SCORES], bool is_general, bool has_mask, u32 (&weights)[WORDS]) const {
    float factor[2] = {p.problem.scale, p.problem.scale};
    if constexpr (FP8) {
      for_each([&](int i) {
        const float score = __fmul_rn(at(tile, i), of(&Facts::query_scale, i) * job.key_scale);
        tile[i] = __float_as_uint(Config::softcap ? score + of(&Facts::mean_score, i) : score);
      });
      factor[0] = factor[1] = 1;
    }
    [[maybe_unused]] float slope[SCORES];
    if constexpr (Config::softcap) {
      p.terms.cap<false, false>(tile, factor, {});
      for_each([&](int i) { slope[i] = fmaf(-at(tile, i), at(tile, i), 1); });
    }
    if constexpr (Config::alibi) {
      add_alibi<false>(tile, factor, {job.slope, job.slope}, key + job.reversed.diagonal - first_query, 8);
    }
    if (__builtin_expect(is_general, false)) {
      subtract_tops(tile, factor[0], has_mask);
      factor[0] = 1;
    }
    const float gain = factor[0] * LOG2_E;
    for_each([&](int i) { tile[i] = __float_as_uint(fast_exp2(fmaf(at(tile, i), gain, of(&Facts::offset, i)))); });
    if constexpr (Config::dropout) p.dropout.mark_transposed(tile, job.sequence, job.head, key, first_query);
    if constexpr (Config::softcap) {
      pack_weights(tile, weights);
      for_each([&](int i) { tile[i] = __float_as_uint(at(tile, i) * slope[i]); });
    }
  }

  static DEVICE void pack_weights(const u32 (&tile)[SCORES], u32 (&weights)[WORDS]) {
    u32 kept[SCORES];
    for_each([&](int i) { kept[i] = Config::dropout ? max(int(tile[i]), 0) : tile[i]; });
    pack_words(kept, weights);
  }

  // Replaces the products of dO and V by dS.
  DEVICE void differentiate(u32 (&products)[SCORES], const u32 (&tile)[SCORES]) const {
    for_each([&](int i) {
      float x = at(products, i);
      if constexpr (FP8) x *= of(&Facts::gradient_scale, i);
      if constexpr (FP8 && Config::dropout) x += of(&Facts::center, i);
      if constexpr (Config::dropout) x = int(tile[i]) < 0 ? 0 : x * p.dropout.gain;
      products[i] = __float_as_uint((x - of(&Facts::delta, i)) * (Config::dropout ? fabsf(at(tile, i)) : at(tile, i)));
    });
  }

 private:
  template <class Action>
  static DEVICE void for_each(Action action) {
    UNROLL for (int i = 0; i < SCORES; ++i) action(i);
  }
  static DEVICE float at(const u32 (&tile)[SCORES], int i) { return __uint_as_float(tile[i]); }

  // A fact about the query of score i.
  template <class Field>
  DEVICE float of(Field field, int i) const {
    const float* run = facts[key_of(i) / RUN_ROWS].*field;
    const float2 pair = *reinterpret_cast<const float2*>(run + (key_of(i) & 8) + column);
    return i % 2 ? pair.y : pair.x;
  }

  // The way that suits any tile. The scores are rounded as in the forward, so that a far row's top cancels exactly.
  DEVICE void subtract_tops(u32 (&tile)[SCORES], float factor, bool has_mask) const {
    for_each([&](int i) { tile[i] = __float_as_uint(__fmul_rn(at(tile, i), factor)); });
    if constexpr (MASK) {
      if (has_mask) p.mask.transposed().template add<Config::mask_type>(job.mask, tile, key, first_query);
    }
    for_each([&](int i) {
      // Whatever the rounding, no probability is far above 1.
      tile[i] = __float_as_uint(min_nan(at(tile, i) - of(&Facts::top, i), fmaf(of(&Facts::offset, i), -LN_2, 1)));
    });
    const Sequence& pairs = job.reversed;
    auto visible = [&](int own) { return own < pairs.queries.length ? visible_keys(pairs, own, first_query) : 0; };
    hide<MINUS_INFINITY>(tile, {visible(key), visible(key + 8)});
  }
};
