// What the quantizing kernel is given, and how its blocks divide it.
#pragma once
#include "attention/problem.cuh"
#include "attention/quantized.cuh"
#include "ptx/grid.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int WIDTH = Config::key_width > Config::value_width ? Config::key_width : Config::value_width;
constexpr int PACKED_PART = Config::stages * KEY_BLOCK;  // a packed sequence has a part for every so many keys
constexpr u32 FORMS = (Config::key_width > 0) + (Config::value_width > 0);

// A (batch or head, token or head, channel) fp32 tensor with 16-byte aligned rows. Strides are in elements.
struct Table {
  const float* data;
  i64 outer_stride, inner_stride;

  DEVICE const float* row(int outer, int inner) const { return data + outer * outer_stride + inner * inner_stride; }
};

// Queries that are being staged take the place of k and `keys`.
struct QuantizeParams {
  Rows k, v;
  QuantizedKeys keys;
  QuantizedValues values;
  u32* tallies;  // (batch, heads, chunk_slots, FORMS, WIDTH); null if no statistic has to be found
  const float *given_mean, *v_descale;
  Table shares, norm_weight, cos, sin;  // as in meta/staging.py; the rows of `shares` need not be aligned
  Tokens tokens;
  int key_dim, value_dim, rotary_dim;
  float norm_eps;
  Zeros zeros;                  // that the attention kernel needs
  Divisor heads, parts;         // of one head's keys or values, in one row of the batch
  int chunk_slots, tile_slots;  // likewise
  u32 resident;                 // blocks that the card runs at a time
  bool tally, round;            // the passes that this launch makes
};

// A sequence's keys, counted from one of them on.
struct Run {
  const float* shares;
  int length;

  DEVICE bool has(int key) const { return key < length; }
  // A key's weight in the mean, if Config::shares. Where it is zero, the key does not count towards ranges either.
  DEVICE float share(int key) const { return has(key) ? __ldg(shares + key) : 0; }
  DEVICE bool counts(int key) const { return Config::shares ? share(key) > 0 : has(key); }
};

// A tile is one KEY_BLOCK of a head's keys or values, a chunk is a run of tiles, and a part is a run of chunks.
//
// Sums are taken chunk by chunk. Those follow from the sequence's length alone, so a head's mean has the same bits in
// any batch, however many parts it has there.
struct Part {
  int batch, head, sequence;
  bool of_values;
  Span span;
  u32 head_tiles, head_chunks, first_chunk;
  int first_tile, tiles;

  // The first heads are rounded last, so that their codes are still in L2 when the attention kernel starts with them.
  // A launch that only tallies goes the other way.
  DEVICE Part(const QuantizeParams& p, u32 block) {
    if (p.round) block = gridDim.x - 1 - block;
    const u32 whole = block / p.parts, slot = block % p.parts;
    head = whole / FORMS % p.heads, batch = whole / FORMS / p.heads;
    of_values = whole % FORMS == (Config::key_width > 0);
    sequence = Config::packed ? p.tokens.sequence_of<PACKED_PART>(slot) : batch;
    span = p.tokens.span<Config::packed>(sequence);
    head_tiles = ceil_div(span.length, KEY_BLOCK), head_chunks = min(head_tiles, Config::most_chunks);
    auto first_chunk_of = [&](u32 slot) {
      if constexpr (!Config::packed) return slot * head_chunks / p.parts;
      const u32 parts = max(ceil_div(span.length, PACKED_PART), 1);
      return min(slot - p.tokens.first_slot<PACKED_PART>(sequence), parts) * head_chunks / parts;
    };
    first_chunk = first_chunk_of(slot), first_tile = start_of(first_chunk);
    tiles = start_of(first_chunk_of(slot + 1)) - first_tile;
  }

  DEVICE int start_of(u32 chunk) const { return chunk * max(head_tiles, Config::most_chunks) / Config::most_chunks; }

  DEVICE u32* tallies(const QuantizeParams& p, int chunk) const {
    return p.tallies + (slot(p, p.chunk_slots, chunk) * FORMS + of_values % FORMS) * WIDTH;
  }
  DEVICE i64 tile_slot(const QuantizeParams& p, int tile) const { return slot(p, p.tile_slots, tile); }
  DEVICE i64 sequence_head(const QuantizeParams& p) const { return i64(sequence) * p.heads.value + head; }

  DEVICE Run keys_from(const QuantizeParams& p, int first) const {
    return {p.shares.row(batch, head) + first, span.length - first};
  }
  DEVICE bool all_count(int tile) const { return !Config::shares && tile < span.length / KEY_BLOCK; }

 private:
  DEVICE i64 slot(const QuantizeParams& p, int slots, int index) const {
    const int first = Config::packed ? u32(span.start) / KEY_BLOCK + sequence : 0;
    return (i64(batch) * p.heads.value + head) * slots + first + index;
  }
};
