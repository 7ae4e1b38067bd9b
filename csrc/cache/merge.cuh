// Joins the pieces of each row, and writes the output. A thread takes four channels.
#pragma once
#include "attention/output.cuh"
#include "cache/pieces.cuh"
#include "ptx/grid.cuh"

constexpr int MERGE_THREADS = 256;

// Tops and totals stay apart: for scores far from zero, an lse has too few bits to weigh the pieces by.
struct Partial {
  float top = -infinity(), total = 0, sum[4] = {};

  static DEVICE Partial read(const PieceNote* note, const float* sums, bool exists) {
    const float2 n = exists ? *reinterpret_cast<const float2*>(note) : float2{-infinity(), 0};
    const float4 x = exists ? *reinterpret_cast<const float4*>(sums) : float4{};
    return {n.x, n.y, {x.x, x.y, x.z, x.w}};
  }

  DEVICE Partial from_lane(int distance) const {
    auto traded = [&](float x) { return __shfl_xor_sync(WHOLE_WARP, x, distance); };
    return {traded(top), traded(total), {traded(sum[0]), traded(sum[1]), traded(sum[2]), traded(sum[3])}};
  }

  DEVICE void join(const Partial& other) {
    const RowSoftmax both{{fmaxf(top, other.top)}};
    const float own = both.decay_since(0, top), others = both.decay_since(0, other.top);
    top = both.top[0], total = fmaf(total, own, other.total * others);
    UNROLL for (int c = 0; c < 4; ++c) sum[c] = fmaf(sum[c], own, other.sum[c] * others);
  }
};

// One sharer's part of a row's pieces.
DEVICE Partial collect(const DecodeParams& p, i64 flat_token, Token token, u32 head, int channel, int sharer) {
  constexpr int AT_ONCE = 6;
  const i64 first = p.first_piece(flat_token, head);
  const PieceNote note = p.notes[first];
  Partial joined = Partial::read(p.notes + first, p.sums + first * Config::value_dim + channel, sharer == 0);
  const u32 kv_head = head / p.group, row = token.index * p.group.value + head % p.group, sharers = p.sharers.value;
  const u32 stride = sharers * p.problem.kv_heads * TILE_ROWS;
  _Pragma("unroll 1") for (int done = sharer; done < note.followers; done += AT_ONCE * sharers) {
    const i64 piece = p.later_piece(note.worker + 1 + done, kv_head, row);
    const PieceNote* notes = p.notes + piece;
    const float* sums = p.sums + piece * Config::value_dim + channel;
    Partial parts[AT_ONCE];
    UNROLL for (u32 i = 0; i < AT_ONCE; ++i) {
      parts[i] = Partial::read(notes + i * stride, sums + i * stride * Config::value_dim, done + i * sharers < note.followers);
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) joined.join(parts[i]);
  }
  return joined;
}

DEVICE void finish(const DecodeParams& p, Token token, u32 head, int channel, Partial row) {
  const bool empty = row.total == 0;
  float lse = empty ? -infinity() : RowSoftmax{{row.top}}.log_sum_exp(0, row.total);
  const float gain = p.terms.sinks ? add_sink(lse, p.terms.sinks[head]) : 1;
  const float factor = empty ? 0 : __fdividef(gain, row.total);
  const float descale = empty ? 0 : p.terms.v_descale.at(token.sequence, head / p.group);
  scale_rows<8>(row.sum, {factor, factor});
  auto pair = [&](int c) { return pack<Config::dtype>(row.sum[c] * descale, row.sum[c + 1] * descale); };
  *reinterpret_cast<uint2*>(p.out.row(token.batch, head, token.row) + 2 * channel) = {pair(0), pair(2)};
  if (p.lse && channel == 0) p.lse[(i64(token.batch) * p.problem.heads + head) * p.problem.queries.total + token.row] = lse;
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS, 4) attn_merge(const __grid_constant__ DecodeParams p) {
  // The decoding kernel lets this one start only once all before it have ended, so the lengths may be read at once.
  const u32 flat_token = blockIdx.x / p.token_blocks, quads = Config::value_dim / 4;
  const Token token = p.problem.queries.token(flat_token);
  const bool is_long = token.is_used && p.problem.queries.whole(token.sequence).length >= p.cache.long_queries;
  await_previous_grid(), let_next_grid_start();
  if (is_long) return;
  const u32 end = p.problem.heads * quads * p.sharers.value;
  const u32 stride = p.token_blocks.value * MERGE_THREADS;
  _Pragma("unroll 1") for (u32 first = blockIdx.x % p.token_blocks * MERGE_THREADS; first < end; first += stride) {
    const u32 i = first + threadIdx.x, sharer = i % p.sharers;
    const u32 head = i / p.sharers / quads, channel = i / p.sharers % quads * 4;
    Partial row;
    if (i < end && token.is_used) row = collect(p, flat_token, token, head, channel, sharer);
    _Pragma("unroll 1") for (int step = 1; step < p.sharers.value; step *= 2) row.join(row.from_lane(step));
    if (i < end && sharer == 0) finish(p, token, head, channel, row);
  }
}
