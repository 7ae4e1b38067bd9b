// What the decoding kernel is given, and the pieces of attention that it leaves for the merging one.
#pragma once
#include "attention/output.cuh"
#include "attention/softmax.cuh"
#include "attention/terms.cuh"
#include "cache/pages.cuh"

// A sequence has a row for each query and each head that shares a KV head, the heads running fastest.
constexpr int TILE_KEYS = 32, TILE_ROWS = 16 * Config::row_warps;
constexpr bool FP8_CACHE = Config::cache_type == Dtype::e4m3;
// FP8 values widen to fp16 in one instruction.
constexpr Dtype PRODUCT_TYPE = FP8_CACHE ? Dtype::fp16 : Config::dtype;
using RowSoftmax = Softmax<TILE_KEYS, false, PRODUCT_TYPE, true>;

// A row's softmax over some of its keys. The piece that starts the row says which workers have the others. If
// none has, the row is in the output already.
struct alignas(16) PieceNote {
  float top, total;
  int worker, followers;
};

struct DecodeParams {
  Problem problem;
  Terms terms;
  Cache cache;
  Rows q, qv, out;
  float* lse;
  PieceNote* notes;
  float* sums;  // the weighted values of each piece, not yet divided
  Divisor batch, kv_heads, group;  // the last counts the heads that share a KV head
  int workers, splits;
  Divisor sharers, token_blocks;  // the merging lanes that divide a row's pieces, and blocks that divide a token
  int follows_append;             // which changes only the caches and q, so the lengths may be read while it runs

  DEVICE i64 lse_row(i64 batch, int head) const { return (batch * problem.heads + head) * problem.queries.total; }

  // There is a piece for each row of the output, and then a tile of them for each block: only the first that a block
  // works on can have been started by another.
  DEVICE i64 first_piece(Token token, int head) const {
    return (i64(token.batch) * problem.queries.total + token.row) * problem.heads + head;
  }
  DEVICE i64 later_piece(int worker, int kv_head, u32 row) const {
    const i64 block = worker * problem.kv_heads + kv_head;
    return problem.queries.count() * problem.heads + block * TILE_ROWS + row % TILE_ROWS;
  }
};

// The last step of one row of the output. What it needs from memory is read when it is made.
struct Ending {
  char* out;
  float* lse;  // null unless this thread writes it
  float sink, descale, factor;
  bool empty;

  DEVICE Ending(const DecodeParams& p, Token token, u32 head, bool writes_lse)
      : out(p.out.row(token.batch, head, token.row)),
        lse(p.lse && writes_lse ? p.lse + p.lse_row(token.batch, head) + token.row : nullptr),
        sink(p.terms.sinks ? p.terms.sinks[head] : -infinity()),
        descale(FP8_CACHE && token.is_used ? p.terms.v_descale.at(token.sequence, head / p.group) : 1) {}

  DEVICE void close(float top, float total) {
    float gain = 1;
    empty = total == 0;
    if (lse || sink != -infinity()) {
      float logarithm = empty ? -infinity() : RowSoftmax{{top}}.log_sum_exp(0, total);
      gain = add_sink(logarithm, sink);
      if (lse) *lse = logarithm;
    }
    factor = scaled(__fdividef(gain, total), descale, descale);
  }

  template <int COUNT>
  DEVICE void write(int channel, const float (&sum)[COUNT]) const {
    struct alignas(2 * COUNT) { u32 pairs[COUNT / 2]; } words;
    UNROLL for (int c = 0; c < COUNT; c += 2) {
      const u32 pair = pack<Config::dtype>(scaled(sum[c], factor, sum[c]), scaled(sum[c + 1], factor, sum[c + 1]));
      words.pairs[c / 2] = empty ? 0 : pair;
    }
    *reinterpret_cast<decltype(words)*>(out + 2 * channel) = words;
  }
};
