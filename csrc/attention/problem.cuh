// The shape of a call, and which keys each query sees.
#pragma once
#include "ptx/types.cuh"

// A (batch, head, token, channel) tensor whose rows are dense and 16-byte aligned. Strides are in bytes.
struct Rows {
  char* data;
  i64 batch_stride, head_stride, token_stride;

  DEVICE char* row(int batch, int head, int token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

// A run of queries visits key tiles end - 1 down to 0. Those below `whole` need no mask.
struct KeyTiles {
  int whole, end;
};

struct Problem {
  int heads, kv_heads, q_len, k_len;
  int reach;  // query i sees keys up to i + reach: the diagonal when causal, else k_len
  float scale;

  DEVICE int visible_keys(int query) const { return max(0, min(k_len - 1, query + reach) + 1); }

  // A run of queries before the first one visits nothing.
  template <int TILE_KEYS>
  DEVICE KeyTiles key_tiles(int first_query, int queries) const {
    if (first_query < 0) return {0, 0};
    const int last_query = min(first_query + queries, q_len) - 1;
    return {visible_keys(first_query) / TILE_KEYS, ceil_div(visible_keys(last_query), TILE_KEYS)};
  }
};
