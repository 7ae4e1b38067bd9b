// What the decoding kernel is given, and the pieces of attention that it leaves for the merging one.
#pragma once
#include "attention/softmax.cuh"
#include "attention/terms.cuh"
#include "cache/pages.cuh"

// A sequence has a row for each query and each head that shares a KV head, the heads running fastest.
constexpr int TILE_KEYS = 32, TILE_ROWS = 16 * Config::row_warps;
// FP8 values widen to fp16 in one instruction.
constexpr Dtype PRODUCT_TYPE = Config::cache_type == Dtype::e4m3 ? Dtype::fp16 : Config::dtype;
using RowSoftmax = Softmax<TILE_KEYS, false, PRODUCT_TYPE, true>;

// A row's softmax over some of its keys. The piece that starts the row says which workers have the others.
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

  // There is a piece for each row of the output, and then a tile of them for each block: only the first that a block
  // works on can have been started by another.
  DEVICE i64 first_piece(i64 flat_token, int head) const { return flat_token * problem.heads + head; }
  DEVICE i64 later_piece(int worker, int kv_head, u32 row) const {
    const i64 block = worker * problem.kv_heads + kv_head;
    return first_piece(problem.queries.count(), 0) + block * TILE_ROWS + row % TILE_ROWS;
  }
};
