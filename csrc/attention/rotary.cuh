// The arithmetic of the rotary embedding, on pieces of eight channels.
#pragma once
#include "ptx/math.cuh"

// A channel turns together with its neighbour, or with the one that lies half of the `dim` turning channels away.
template <bool INTERLEAVED>
struct Pairing {
  static constexpr int ANGLES = INTERLEAVED ? 4 : 8;

  bool second_half;
  int partner, first_angle;

  DEVICE Pairing(int piece, int dim) : second_half(!INTERLEAVED && piece >= dim / 16) {
    partner = second_half ? piece - dim / 16 : piece + dim / 16;
    first_angle = ANGLES * (second_half ? partner : piece);
  }

  // `other` is the partner's piece, or room for this one's if INTERLEAVED.
  DEVICE void turn(float (&x)[8], float (&other)[8], const float (&cos)[ANGLES], const float (&sin)[ANGLES]) const {
    UNROLL for (int c = 0; INTERLEAVED && c < 8; ++c) other[c] = x[c ^ 1];
    UNROLL for (int c = 0; c < 8; ++c) {
      const int angle = c * ANGLES / 8;
      const bool is_second = INTERLEAVED ? c % 2 : second_half;
      x[c] = fmaf(x[c], cos[angle], (is_second ? other[c] : -other[c]) * sin[angle]);
    }
  }
};
