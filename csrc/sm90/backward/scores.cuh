// From a thread's products to P and dS. The tiles are transposed: a thread has two keys, and 2 of every 8 queries.
#pragma once
#include "sm90/backward/storage.cuh"

constexpr int SCORES = QUERIES / 2, RUN_SCORES = RUN_ROWS / 2, RUN_WORDS = RUN_SCORES / 2;

template <class Facts>
struct Scores {
  const BackwardParams& p;
  const Job& job;
  const Visit& visit;
  const Facts* facts;
  const int key;  // the thread's first
  const int first_query = visit.tile * QUERIES;
  const u32 index = thread() % GROUP_THREADS, column = index % 4 * 2;
  float gain;
  float slope[Config::softcap ? SCORES : 1];

  // The queries that each of the thread's keys is seen by.
  DEVICE uint2 visible() const {
    const Sequence& pairs = job.reversed;
    auto of_key = [&](int own) { return visible_keys(pairs, own, first_query) & -u32(own < pairs.queries.length); };
    return {of_key(key), of_key(key + 8)};
  }

  // Replaces the products of Q and K by what, times `gain` and plus its query's offset, is the exponent of P.
  DEVICE void adjust(u32 (&tile)[SCORES], bool has_edge, uint2 shown, bool is_general) {
    float factor[2] = {p.problem.scale, p.problem.scale};
    if constexpr (FP8) {
      for_each([&](int i) {
        const float score = __fmul_rn(at(tile, i), of(&Facts::query_scale, i) * job.key_scale);
        tile[i] = __float_as_uint(Config::softcap ? score + of(&Facts::mean_score, i) : score);
      });
      factor[0] = factor[1] = 1;
    }
    if constexpr (Config::softcap) {
      p.terms.cap<false, false>(tile, factor, {});
      for_each([&](int i) { slope[i] = fmaf(-at(tile, i), at(tile, i), 1); });
    }
    if constexpr (Config::alibi) {
      add_alibi<false>(tile, factor, {visit.slope, visit.slope}, key + job.reversed.diagonal - first_query, 8);
    }
    if (__builtin_expect(is_general, false)) {
      subtract_tops(tile, factor[0]);
      factor[0] = 1;
    }
    if (__builtin_expect(has_edge, false)) hide<MINUS_INFINITY>(tile, {shown.x, shown.y});
    gain = ADDENDS && is_general ? 1 : factor[0] * LOG2_E;
  }

  // What every score needs to know about its query, for one run.
  struct Queries {
    float offset[RUN_SCORES], delta[RUN_SCORES];
  };
  DEVICE Queries queries(int run) const {
    Queries x{};
    if constexpr (!ADDENDS) {
      UNROLL for (int i = 0; i < RUN_SCORES; ++i) x.offset[i] = of(&Facts::offset, run * RUN_SCORES + i);
      UNROLL for (int i = 0; i < RUN_SCORES; ++i) x.delta[i] = of(&Facts::delta, run * RUN_SCORES + i);
    }
    return x;
  }

  // One run's P and dS, from the adjusted tile and the products of dO and V.
  DEVICE void differentiate(int run, const Queries& own, const u32 (&tile)[SCORES], const u32 (&products)[SCORES],
                            u32 (&weights)[RUN_WORDS], u32 (&score_gradients)[RUN_WORDS]) const {
    const int first = run * RUN_SCORES;
    u32 marked[RUN_SCORES];  // P, negated where dropout drops it
    UNROLL for (int i = 0; i < RUN_SCORES; ++i) {
      marked[i] = __float_as_uint(fast_exp2(fmaf(at(tile, first + i), gain, own.offset[i])));
    }
    if constexpr (Config::dropout) {
      p.dropout.mark_transposed(marked, job.sequence, visit.head, key, first_query + run * RUN_ROWS);
    }
    float kept[RUN_SCORES], gradient[RUN_SCORES];
    UNROLL for (int i = 0; i < RUN_SCORES; ++i) {
      float x = at(products, first + i), weight = kept[i] = __uint_as_float(marked[i]);
      if constexpr (FP8) x *= of(&Facts::gradient_scale, first + i);
      if constexpr (FP8 && Config::dropout) x += of(&Facts::center, first + i);
      if constexpr (Config::dropout) {
        x = int(marked[i]) < 0 ? 0 : x * p.dropout.gain;
        kept[i] = __int_as_float(max(int(marked[i]), 0)), weight = fabsf(weight);
      }
      if constexpr (Config::softcap) weight *= slope[first + i];
      gradient[i] = (x - own.delta[i]) * weight;
    }
    UNROLL for (int w = 0; w < RUN_WORDS; ++w) {
      weights[w] = narrow<Config::dtype>(kept[2 * w], kept[2 * w + 1]);
      score_gradients[w] = narrow<Config::dtype>(gradient[2 * w], gradient[2 * w + 1]);
    }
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
  DEVICE void subtract_tops(u32 (&tile)[SCORES], float factor) const {
    // The branch also keeps ptxas from mixing the two passes, for which it has no registers.
    if (factor != 1) for_each([&](int i) { tile[i] = __float_as_uint(__fmul_rn(at(tile, i), factor)); });
    if constexpr (MASK) {
      if (visit.patch & (HOLES | BIASED)) {
        p.mask.transposed().template add<Config::mask_type>(visit.mask, tile, key, first_query);
      }
    }
    for_each([&](int i) {
      // Whatever the rounding, no probability is far above 1.
      const float offset = of(&Facts::offset, i), x = min_nan(at(tile, i) - of(&Facts::top, i), fmaf(offset, -LN_2, 1));
      tile[i] = __float_as_uint(ADDENDS ? fmaf(x, LOG2_E, offset) : x);
    });
  }
};
