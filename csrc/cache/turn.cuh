// The rotary embedding of tokens in global memory. Each thread takes a piece of eight channels.
#pragma once
#include "attention/problem.cuh"
#include "attention/rotary.cuh"

template <Dtype TYPE>
struct alignas(8 * bytes_of(TYPE)) Piece {
  u32 words[2 * bytes_of(TYPE)];

  static DEVICE Piece of(const float (&x)[8]) {
    auto pair = [&](int c) { return narrow<TYPE>(x[c], x[c + 1]); };
    if constexpr (TYPE == Dtype::e4m3) return {pack_e4m3(x[0], x[1], x[2], x[3]), pack_e4m3(x[4], x[5], x[6], x[7])};
    else return {pair(0), pair(2), pair(4), pair(6)};
  }

  DEVICE void read(float (&x)[8]) const {
    UNROLL for (int c = 0; c < 8; c += 2) {
      float2 pair;
      if constexpr (TYPE == Dtype::e4m3) pair = unpack<Dtype::fp16>(widen_e4m3(words[c / 4] >> c % 4 * 8));
      else pair = unpack<TYPE>(words[c / 2]);
      x[c] = pair.x, x[c + 1] = pair.y;
    }
  }
};

struct Angles {
  const char *cos, *sin;
  i64 cos_stride, sin_stride;  // in bytes
  int positions, dim;
  float direction;

  DEVICE bool turns(int piece) const { return Config::table_type != Dtype::none && 8 * piece < dim; }

  // Reads a piece of a row, and turns it if it is one of those that turn. A position past the tables gives NaN.
  template <Dtype TYPE>
  DEVICE void read(const Piece<TYPE>* row, int piece, u32 position, float (&x)[8]) const {
    Piece<TYPE>(row[piece]).read(x);
    if constexpr (Config::table_type != Dtype::none) {
      if (!turns(piece)) return;
      const Pairing<Config::interleaved> pairing(piece, dim);
      float other[8], cosines[pairing.ANGLES], sines[pairing.ANGLES];
      if constexpr (!Config::interleaved) Piece<TYPE>(row[pairing.partner]).read(other);
      UNROLL for (int a = 0; a < pairing.ANGLES; ++a) {
        auto entry = [&](const char* table, i64 stride) {
          const auto* entries = reinterpret_cast<const Element<Config::table_type>*>(table + position * stride);
          return position < positions ? entries[pairing.first_angle + a].value() : not_a_number();
        };
        cosines[a] = entry(cos, cos_stride), sines[a] = entry(sin, sin_stride) * direction;
      }
      pairing.turn(x, other, cosines, sines);
    }
  }
};

// Writes a turned copy of x. A sequence's tokens turn at `step` positions from each other.
struct Turning {
  Angles angles;
  Rows x, out;
  Tokens tokens;
  const int* starts;  // may be null
  int heads, dim, step;

  // `index` counts the pieces of all tokens.
  DEVICE void run(u64 index) const {
    using Eight = Piece<Config::dtype>;
    const u32 pieces = dim / 8, piece = index % pieces, head = index / pieces % heads;
    const u64 flat = index / pieces / heads;
    if (flat >= tokens.count()) return;
    const Token token = tokens.token(flat);
    const auto* row = reinterpret_cast<const Eight*>(x.row(token.batch, head, token.row));
    Eight result = {};
    if (token.is_used && angles.turns(piece)) {
      const i64 position = i64(starts ? starts[token.sequence] : 0) + step * token.index;
      float turned[8];
      angles.read(row, piece, position < 0 ? ~0u : position, turned);
      result = Eight::of(turned);
    } else if (token.is_used) {
      result = row[piece];
    }
    reinterpret_cast<Eight*>(out.row(token.batch, head, token.row))[piece] = result;
  }
};
