// What the quantization passes are given, and how their blocks divide it.
#pragma once
#include "attention/problem.cuh"
#include "attention/quantized.cuh"

constexpr int THREADS = 256;
constexpr int WIDTH = Config::key_width > Config::value_width ? Config::key_width : Config::value_width;

enum Statistic { MEAN, LOWEST, HIGHEST, STATISTICS };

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
  float* partials;  // (batch, heads, slots, STATISTICS, WIDTH)
  const float *given_mean, *v_descale;
  Table shares, norm_weight, cos, sin;  // as in meta/staging.py; the rows of `shares` need not be aligned
  Tokens tokens;
  int heads, key_dim, value_dim, rotary_dim;
  int chunk_slots, block_slots;  // of one head, in one row of the batch
  float norm_eps;
};

// One chunk or block of a head's keys or values. Neighbouring blocks take neighbouring heads, as NHD stores them.
// K's parts precede V's. Packed sequences give a chunk the slot of the block that has its number.
struct Part {
  int batch, head, sequence, slot, index;  // `index` counts from the sequence's start
  Span span;
  bool of_values;

  DEVICE Part(const QuantizeParams& p, u32 block, u32 slots) {
    const u32 batches = Config::packed ? 1 : p.tokens.sequences;
    head = block % p.heads, block /= p.heads;
    slot = block % slots, block /= slots;
    of_values = Config::key_width == 0 || (Config::value_width > 0 && block >= batches);
    batch = block >= batches ? block - batches : block;
    sequence = Config::packed ? p.tokens.sequence_of<KEY_BLOCK>(slot) : batch;
    index = Config::packed ? slot - p.tokens.first_slot<KEY_BLOCK>(sequence) : slot;
    span = p.tokens.span<Config::packed>(sequence);
  }

  // They follow from the sequence alone, so that a head's mean has the same bits in any batch.
  DEVICE int chunks() const { return min(Config::most_chunks, ceil_div(span.rows, 2 * KEY_BLOCK)); }

  DEVICE float* partial(const QuantizeParams& p, int chunk, Statistic statistic) const {
    const i64 at = (i64(batch) * p.heads + head) * p.chunk_slots + (slot - index + chunk);
    return p.partials + (at * STATISTICS + statistic) * WIDTH;
  }

  DEVICE i64 block(const QuantizeParams& p) const { return (i64(batch) * p.heads + head) * p.block_slots + slot; }
  DEVICE i64 sequence_head(const QuantizeParams& p) const { return i64(sequence) * p.heads + head; }

  // A key's weight in the mean, if Config::shares. Where it is zero, the key does not count towards ranges either.
  DEVICE float share(const QuantizeParams& p, int key) const { return __ldg(p.shares.row(batch, head) + key); }
  DEVICE bool counts(const QuantizeParams& p, int key) const {
    return key < span.length && (!Config::shares || share(p, key) > 0);
  }
};
