// Where a sequence's keys lie in a KV cache. meta/cache.py defines what is in use, and what makes a sequence faulty.
#pragma once
#include "attention/problem.cuh"

// Its keys are the positions that some query sees; a faulty one has none. Bad page ids show only when they are read.
struct CachedSequence : Sequence {
  int row, first_new;
  bool faulty;

  DEVICE int end() const { return keys.start + keys.length; }
  // New keys are stored even where a window or the padding hides them.
  DEVICE int first_used() const { return min(keys.start, first_new); }
};

// A position's place in the caches.
struct Slot {
  int page, token;  // the token is negative if the position is not in use
};

// A row of a flat cache is a single page. The capacity is the Problem's total of keys.
struct Cache {
  Rows k, v;
  Tokens new_keys;
  const int *lengths, *left_pads, *chosen_rows, *rotary_starts, *page_table;  // all but the first may be null
  i64 table_stride;
  Divisor page_size;
  int rows, pages;
  int rotary_positions, turned_queries;  // the most of a sequence's queries that turn at different positions
  int long_queries;                      // a sequence with this many goes through the forward loop

  DEVICE CachedSequence sequence(const Problem& problem, int index) const {
    const Span queries = problem.queries.whole(index);
    const int capacity = problem.keys.total, added = new_keys.whole(index).length;
    const int stored = lengths[index], pad = left_pads ? left_pads[index] : 0;
    const int row = chosen_rows ? chosen_rows[index] : index, start = rotary_starts ? rotary_starts[index] : 0;
    const int turned = rotary_starts ? max(added, min(queries.length, turned_queries)) : 0;
    const bool faulty = (u32(row) >= rows) | (stored < 0) | (stored > capacity - added) | (u32(pad) > capacity) |
                        (turned > 0 & (start < 0 | start > rotary_positions - turned));
    const int end = faulty ? 0 : stored + added;
    const int begin = clamp(max(i64(pad), i64(end) - queries.length - problem.left), 0, end);
    return {problem.sequence(queries, {begin, end - begin, end - begin}), row, faulty ? 0 : stored, faulty};
  }

  DEVICE Slot slot(int row, u32 position, bool in_use) const {
    const int* id = page_table + row * table_stride + position / page_size;
    return {in_use && page_table ? *id : row, in_use ? int(position % page_size) : -1};
  }

  DEVICE bool is_bad(Slot slot) const { return slot.token >= 0 && u32(slot.page) >= pages; }

  // Null unless the slot is in use and exists.
  DEVICE char* address(const Rows& cache, int head, Slot slot) const {
    char* const row = cache.row(slot.page, head, slot.token);
    return slot.token >= 0 & u32(slot.page) < pages ? row : nullptr;
  }

  // Looks at one thread's share of the pages that hold a row's positions from `begin` up to `end`.
  template <int THREADS, int AT_ONCE>
  DEVICE bool has_bad_page(int row, u32 begin, u32 end, int thread) const {
    if (!page_table || begin >= end) return false;
    const int* ids = page_table + row * table_stride;
    const int last = (end - 1) / page_size;
    u32 largest = 0;
    _Pragma("unroll 1") for (int i = begin / page_size + thread; i <= last; i += AT_ONCE * THREADS) {
      UNROLL for (int j = 0; j < AT_ONCE; ++j) largest = max(largest, u32(ids[min(i + j * THREADS, last)]));
    }
    return largest >= pages;
  }
};
