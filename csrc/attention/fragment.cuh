// A thread's share of a tile of scores.
//
// It holds two query rows, eight apart. Of every 8 keys it has keys 2t and 2t + 1, t being its lane in the quad.
// A set of its keys is a word with a bit for each, in that order.
#pragma once
#include "attention/problem.cuh"
#include "ptx/warp.cuh"

DEVICE constexpr int row_of(int score) { return score / 2 % 2; }
// Counted from the thread's first key of the tile.
DEVICE constexpr int key_of(int score) { return score / 4 * 8 + score % 2; }
DEVICE constexpr int bit_of(int score) { return score / 4 * 2 + score % 2; }

// The set of the thread's keys that are among the tile's first `count`, which may be any number.
DEVICE u32 keys_below(int count) {
  const u32 own = max(clamp(count, 0, 128) - 2 * quad_lane(), 0);
  return __funnelshift_lc(~0u, 0, own / 8 * 2 + min(own % 8, 2u));
}

// The set of those that a query sees, in the tile that starts at `first_key`.
DEVICE u32 visible_keys(const Sequence& sequence, int query, int first_key) {
  return keys_below(sequence.end_key(query) - first_key) & ~keys_below(sequence.first_key(query) - first_key);
}

// Writes VALUE over every score whose key is not in its row's set.
template <u32 VALUE, int SCORES>
DEVICE void hide(u32 (&tile)[SCORES], const u32 (&shown)[2]) {
  UNROLL for (int i = 0; i < SCORES; ++i) {
    // In place: a select makes ptxas keep two copies of the tile, and spill.
    asm volatile("{.reg .pred hidden; setp.eq.u32 hidden, %1, 0; @hidden mov.b32 %0, %2;}"
                 : "+r"(tile[i]) : "r"(shown[row_of(i)] & 1u << bit_of(i)), "n"(VALUE));
  }
}

// The product that the tensor cores left in a register.
template <bool INTEGER>
DEVICE float product(u32 bits) { return INTEGER ? float(int(bits)) : __uint_as_float(bits); }

DEVICE void add_to(u32& score, float x) { score = __float_as_uint(__uint_as_float(score) + x); }
