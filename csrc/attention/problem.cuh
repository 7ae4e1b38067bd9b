// The shape of a call, where its sequences lie, and which keys each query sees.
#pragma once
#include "ptx/types.cuh"

constexpr int GROUP_ROWS = 64;  // the tokens that a block works on come in groups of so many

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

// One of a call's tokens: `index` counts from its sequence's start, and `batch` and `row` place it in its tensor.
struct Token {
  int sequence, index, batch, row;
  bool is_used;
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
    return {start, rows, used ? clamp(used[sequence], 0, rows) : rows};
  }

  // The same with no branch, for a sequence that exists and uses all its rows.
  DEVICE Span whole(int sequence) const {
    const int start = bounds ? bounds[sequence] : 0, end = bounds ? bounds[sequence + 1] : total;
    const int first = clamp(start, 0, total), rows = clamp(end, first, total) - first;
    return {first, rows, rows};
  }

  DEVICE Token token(int sequence, Span span, int index) const {
    return {sequence, index, bounds ? 0 : sequence, span.start + index, true};
  }

  // The tokens of all sequences are numbered in one run.
  DEVICE i64 count() const { return bounds ? total : i64(sequences) * total; }
  DEVICE Token token(u32 flat) const {
    if (!bounds) return {int(flat / total), int(flat % total), int(flat / total), int(flat % total), true};
    const int sequence = last_where([&](int i) { return bound(i) <= flat; });
    return {sequence, int(flat) - bound(sequence), 0, int(flat), u32(sequence) < sequences};
  }

  // Packed sequences are cut into pieces of UNIT tokens, which get slots in order. So that a slot can be found with no
  // table, a sequence may have one more than it fills. The slots run from -1 to total / UNIT + sequences.
  template <int UNIT>
  DEVICE int first_slot(int sequence) const { return u32(bound(sequence)) / UNIT + sequence; }

  template <int UNIT>
  DEVICE int sequence_of(int slot) const { return last_where([&](int i) { return first_slot<UNIT>(i) <= slot; }); }

 private:
  // The sequence for which `holds` is true while for the next it is false. It is taken to be true for -1.
  template <class Condition>
  DEVICE int last_where(Condition holds) const {
    int low = -1, high = sequences + 1;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (holds(middle)) low = middle;
      else high = middle;
    }
    return low;
  }

  DEVICE int bound(int i) const { return i < 0 ? 0 : i > sequences ? total : clamp(bounds[i], 0, total); }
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

  // The same pairs, with keys in the place of queries.
  DEVICE Sequence reversed() const { return {keys, queries, -diagonal, -ahead, -behind}; }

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
  DEVICE Sequence sequence(int index) const { return sequence(queries.span<PACKED>(index), keys.span<PACKED>(index)); }

  DEVICE Sequence sequence(Span q, Span k) const {
    const int diagonal = bottom_right ? k.length - q.length : 0;
    const int behind = max(i64(diagonal) - left, i64(-q.rows)), ahead = min(i64(diagonal) + right, i64(k.length));
    return {q, k, diagonal, behind, ahead};
  }
};
