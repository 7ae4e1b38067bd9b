// A tile of queries, made of C::groups groups: where it lies, and which key tiles it visits.
#pragma once
#include "attention/call.cuh"

static_assert(GROUP_ROWS == MASK_ROWS);

// One thread works this out, and leaves it in shared memory for the others.
struct Work {
  Sequence sequence;
  int index;  // of the sequence
  int batch, head, kv_head, first_query;
  int groups;                 // that have queries, the last ones; 0 when there is no more work
  int first_tile, last_tile;  // of the keys: `last_tile` is visited first, and is below `first_tile` if none is
  Piece piece;
  float scale, slope;
  int cache_row, first_used;
  float gain;  // of a cache's values; NaN if the sequence is faulty
  Mask::Plane mask;
  u8 needed[3];  // by group, what a patch of an additive mask must have to be visited: SEEN, or SHALLOW

  template <int GROUPS>
  DEVICE bool occupies(int group) const { return group + groups >= GROUPS; }
};

struct Visit {
  int tile;
  u32 patches;  // the mask's, a byte for each group; 0 if it may skip the tile
};

// Where a query tile's keys and values lie, as given and in the quantized forms.
template <class C>
struct Source {
  int batch, head;
  u32 start, first_block;
  const float* scales;

  DEVICE Source(const CallParams& p, const Work& work) : batch(work.batch), head(work.kv_head) {
    const u32 total = p.problem.keys.total;
    const u32 blocks = C::packed ? total / KEY_BLOCK + p.problem.keys.sequences : ceil_div(total, KEY_BLOCK);
    start = C::packed ? work.sequence.keys.start : 0, first_block = C::packed ? start / KEY_BLOCK + work.index : 0;
    scales = p.keys.scale + (i64(batch) * p.problem.kv_heads + head) * blocks + first_block;
  }

  DEVICE float scale(u32 key) const { return C::quantized_keys ? scales[key / KEY_BLOCK] : 1; }
  DEVICE int key_row(u32 key) const { return int(C::quantized_keys ? first_block * KEY_BLOCK : start) + key; }

  // The row and the column at which a tile of values begins.
  DEVICE int2 value_corner(u32 key) const {
    if constexpr (!Features<C>::FP8_VALUES) return {int(start + key), 0};
    return {int((first_block + key / KEY_BLOCK) * stored_width(C::value_dim)), int(key % KEY_BLOCK)};
  }
};

template <class C>
struct Planner {
  static constexpr int TILE_QUERIES = C::groups * GROUP_ROWS;
  static constexpr bool ADDITIVE = C::mask_type != Dtype::boolean;

  const CallParams& p;

  // These return whether the tile has any queries.
  DEVICE bool describe(int job, Work& work) const {
    const QueryTile tile = C::packed ? p.schedule.template packed_tile<TILE_QUERIES>(p.problem, job)
                                     : p.schedule.dense_tile(p.problem, job);
    return describe(tile, p.problem.template sequence<C::packed>(tile.sequence), work);
  }

  DEVICE bool describe(QueryTile tile, const Sequence& sequence, Work& work) const {
    const int most = C::packed ? C::groups : p.schedule.groups;
    const int end_group = ceil_div(sequence.queries.rows, GROUP_ROWS) - tile.rank * most;
    if (C::packed && end_group <= 0) return false;
    const int groups = min(most, end_group), end_query = end_group * GROUP_ROWS;
    const KeyTiles tiles = sequence.key_tiles<C::keys>(end_query - groups * GROUP_ROWS, end_query);
    const int kv_head = u32(tile.head) / (u32(p.problem.heads) / p.problem.kv_heads);
    work.sequence = sequence, work.index = tile.sequence, work.batch = C::packed ? 0 : tile.sequence;
    work.head = tile.head, work.kv_head = kv_head;
    work.first_query = end_query - TILE_QUERIES, work.groups = groups;
    work.first_tile = tiles.begin, work.last_tile = tiles.end - 1;
    if (tiles.end == 0) return true;
    if constexpr (Features<C>::DESCALES) {
      work.scale = p.problem.scale * p.terms.q_descale.at(tile.sequence, kv_head);
      work.scale *= p.terms.k_descale.at(tile.sequence, kv_head);
    }
    if constexpr (C::alibi) work.slope = p.terms.slopes.at(tile.sequence, tile.head);
    if constexpr (Features<C>::MASK) {
      work.mask = p.mask.plane(tile.sequence, tile.head);
      const KeyTiles columns = sequence.key_tiles<MASK_KEYS>(end_query - groups * GROUP_ROWS, end_query);
      _Pragma("unroll 1") for (int group = 0; ADDITIVE && group < C::groups; ++group) {
        const int begin = columns.whole_begin, end = begin + columns.whole;
        work.needed[group] = p.mask.is_anchored(work.mask, query_of(work, group), begin, end) ? SHALLOW : SEEN;
      }
    }
    return true;
  }

  // The first key tile from `tile` down of which the mask leaves some query anything.
  DEVICE Visit next_visit(const Work& work, int tile) const {
    if constexpr (Features<C>::MASK) {
      constexpr int TILES_A_PATCH = MASK_KEYS / C::keys;
      _Pragma("unroll 1") while (tile >= work.first_tile) {
        const int column = p.mask.column(tile * C::keys), first_column = column / PATCHES_A_WORD * PATCHES_A_WORD;
        u64 words[C::groups], any = 0;
        UNROLL for (int group = 0; group < C::groups; ++group) {
          words[group] = p.mask.patch_word(work.mask, query_of(work, group), first_column);
          any |= words[group] & in_every_byte(needed(work, group));
        }
        // The last one, up to `column`, that is needed; or -1.
        const int found = 63 - __clzll(any & ~0ull >> 8 * (first_column + 7 - column)) >> 3;
        if (first_column + found < column) tile = (first_column + found + 1) * TILES_A_PATCH - 1;
        if (found >= 0 && tile >= work.first_tile) {
          u32 patches = 0;
          UNROLL for (int group = 0; group < C::groups; ++group) {
            const u32 patch = u8(words[group] >> 8 * found);
            if (patch & needed(work, group)) patches |= patch << 8 * group;
          }
          return {tile, patches};
        }
      }
    }
    return {tile, 0};
  }

 private:
  static DEVICE int query_of(const Work& work, int group) { return max(work.first_query + group * GROUP_ROWS, 0); }
  static DEVICE u32 needed(const Work& work, int group) { return ADDITIVE ? work.needed[group] : SEEN; }
};
