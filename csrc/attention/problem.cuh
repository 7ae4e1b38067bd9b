// The shape of a call, where its sequences lie, and which keys each query sees.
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

// A sequence owns `rows` tokens from `start` on, and uses the first `length` of them.
struct Span {
  int start, rows, length;
};

// A call's queries, or its keys. The lengths are clamped, so that wrong ones stay inside the tensor.
//
// The packed tokens before the first sequence and after the last form sequences -1 and `sequences`, which use none.
struct Tokens {
  const int *bounds, *used;  // cu_seqlens and seqused; either may be null
  int sequences, total;

  template <bool PACKED>
  DEVICE Span span(int sequence) const {
    const int start = PACKED ? bound(sequence) : 0, rows = PACKED ? max(bound(sequence + 1) - start, 0) : total;
    if (PACKED && u32(sequence) >= sequences) return {start, rows, 0};
    return {start, rows, used ? clamp(__ldg(used + sequence), 0, rows) : rows};
  }

  // Packed sequences are cut into pieces of UNIT tokens, which get slots in order. So that a slot can be found with no
  // table, a sequence may have one more than it fills. The slots run from -1 to total / UNIT + sequences.
  template <int UNIT>
  DEVICE int first_slot(int sequence) const { return u32(bound(sequence)) / UNIT + sequence; }

  template <int UNIT>
  DEVICE int sequence_of(int slot) const {
    int low = -1, high = sequences + 1;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (first_slot<UNIT>(middle) <= slot) low = middle;
      else high = middle;
    }
    return low;
  }

 private:
  DEVICE int bound(int i) const { return i < 0 ? 0 : i > sequences ? total : clamp(__ldg(bounds + i), 0, total); }
};

// A run of queries visits key tiles end - 1 down to begin; `end` is 0 if it sees no key. All of its queries see all of
// the `whole` tiles from whole_begin on.
struct KeyTiles {
  int begin, end, whole_begin, whole;

  DEVICE bool is_whole(int tile) const { return u32(tile - whole_begin) < u32(whole); }
};

// Queries and keys count from the sequence's start.
struct Sequence {
  Span queries, keys;
  int diagonal, behind, ahead;  // query i is aligned with key i + diagonal, and sees i + behind to i + ahead

  DEVICE int first_key(int query) const { return max(0, query + behind); }
  DEVICE int end_key(int query) const { return max(0, min(keys.length - 1, query + ahead) + 1); }

  template <u32 TILE_KEYS>
  DEVICE KeyTiles key_tiles(int first_query, int end_query) const {
    const int first = max(first_query, 0), last = min(end_query, queries.length) - 1;
    const bool any = (first <= last) & (first_key(first) < end_key(last));
    const int begin = first_key(first) / TILE_KEYS, end = ceil_div(end_key(last), TILE_KEYS);
    const int whole_begin = ceil_div(first_key(last), TILE_KEYS), whole_end = end_key(first) / TILE_KEYS;
    return {begin, end * any, whole_begin, max(0, whole_end - whole_begin)};
  }
};

struct Problem {
  Tokens queries, keys;
  int heads, kv_heads, head_dim, value_dim;
  int left, right;  // how far a query sees on each side of its key; the largest int where there is no limit
  int bottom_right;
  float scale;

  template <bool PACKED>
  DEVICE Sequence sequence(int index) const {
    const Span q = queries.span<PACKED>(index), k = keys.span<PACKED>(index);
    const int diagonal = bottom_right ? k.length - q.length : 0;
    const int behind = max(i64(diagonal) - left, i64(-q.rows)), ahead = min(i64(diagonal) + right, i64(k.length));
    return {q, k, diagonal, behind, ahead};
  }
};
