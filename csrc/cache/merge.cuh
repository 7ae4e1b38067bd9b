// Writes the rows that were split, and those of no sequence. A thread takes four channels of some of a row's pieces.
#pragma once
#include "cache/pieces.cuh"
#include "ptx/grid.cuh"

constexpr int MERGE_THREADS = 256;

// Tops and totals stay apart: for scores far from zero, an lse has too few bits to weigh the pieces by.
struct Partial {
  float top, total, sum[4];

  static DEVICE Partial read(const PieceNote* note, const float* sums, bool exists) {
    const float2 n = exists ? *reinterpret_cast<const float2*>(note) : float2{-infinity(), 0};
    const float4 x = exists ? *reinterpret_cast<const float4*>(sums) : float4{};
    return {n.x, n.y, {x.x, x.y, x.z, x.w}};
  }

  template <int COUNT>
  DEVICE void join(const Partial (&others)[COUNT]) {
    float highest = top;
    UNROLL for (const Partial& other : others) highest = fmaxf(highest, other.top);
    raise_to(highest);
    UNROLL for (const Partial& other : others) {
      const float decay = RowSoftmax{{top}}.decay_since(0, other.top);
      total = fmaf(other.total, decay, total);
      UNROLL for (int c = 0; c < 4; ++c) sum[c] = fmaf(other.sum[c], decay, sum[c]);
    }
  }

  // With those of the adjacent lanes. For the whole warp.
  DEVICE void join_lanes(int lanes) {
    float highest = top;
    for (int step = 1; step < lanes; step *= 2) highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, step));
    raise_to(highest);
    for (int step = 1; step < lanes; step *= 2) {
      total += __shfl_xor_sync(WHOLE_WARP, total, step);
      UNROLL for (float& x : sum) x += __shfl_xor_sync(WHOLE_WARP, x, step);
    }
  }

 private:
  DEVICE void raise_to(float highest) {
    const float decay = RowSoftmax{{highest}}.decay_since(0, top);
    top = highest, total *= decay;
    UNROLL for (float& x : sum) x *= decay;
  }
};

// For the whole warp; `index` counts the threads that a token needs. What follows the wait for the pieces adds to the
// time of the call, so all that does not depend on them comes first.
DEVICE void merge(const DecodeParams& p, Token token, u32 index) {
  constexpr u32 QUADS = Config::value_dim / 4, AT_ONCE = 6;
  const u32 sharers = p.sharers.value, sharer = index % p.sharers, channel = index / p.sharers % QUADS * 4;
  const bool exists = index / p.sharers / QUADS < p.problem.heads, has_pieces = exists && token.is_used;
  const u32 head = exists ? index / p.sharers / QUADS : 0, kv_head = head / p.group;
  const i64 first = p.first_piece(token, head);
  i64 later = p.later_piece(1 + sharer, kv_head, token.index * p.group.value + head % p.group);
  const PieceNote* first_note = p.notes + first;
  const float* first_sums = p.sums + first * Config::value_dim + channel;
  Ending ending(p, token, head, channel == 0);
  settle(later), settle(first_note), settle(first_sums), settle(ending.out);
  await_previous_grid(), let_next_grid_start();

  const PieceNote note = has_pieces ? *first_note : PieceNote{};
  const bool is_done = !exists || (has_pieces && note.followers == 0);
  if (!any_lane(!is_done)) return;
  Partial row = Partial::read(first_note, first_sums, note.followers > 0 && sharer == 0);
  const u32 worker_pieces = p.problem.kv_heads * TILE_ROWS, stride = sharers * worker_pieces;
  _Pragma("unroll 1") for (int done = 0; done + sharer < note.followers; done += AT_ONCE * sharers) {
    const i64 piece = later + (note.worker + done) * worker_pieces;
    const PieceNote* notes = p.notes + piece;
    const float* sums = p.sums + piece * Config::value_dim + channel;
    Partial parts[AT_ONCE];
    UNROLL for (u32 i = 0; i < AT_ONCE; ++i) {
      const bool follows = done + sharer + i * sharers < note.followers;
      parts[i] = Partial::read(notes + i * stride, sums + i * stride * Config::value_dim, follows);
    }
    row.join(parts);
  }
  if (sharers > 1) row.join_lanes(sharers);
  if (is_done || sharer > 0) return;
  ending.close(row.top, row.total);
  ending.write(channel, row.sum);
}

// The decoding kernel lets this one start only once all that the call was given is there to be read.
extern "C" __global__ void __launch_bounds__(MERGE_THREADS, 3)
NAMED(attn_merge)(const __grid_constant__ DecodeParams p) {
  const Token token = p.problem.queries.token(blockIdx.x / p.token_blocks);
  if (token.is_used && p.problem.queries.whole(token.sequence).length >= p.cache.long_queries) {
    return await_previous_grid();
  }
  const u32 end = p.problem.heads * (Config::value_dim / 4) * p.sharers.value;
  const u32 stride = p.token_blocks.value * MERGE_THREADS;
  _Pragma("unroll 1") for (u32 first = blockIdx.x % p.token_blocks * MERGE_THREADS; first < end; first += stride) {
    merge(p, token, first + threadIdx.x);
  }
}
