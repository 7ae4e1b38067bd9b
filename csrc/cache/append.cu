// Stores new keys and values in a cache, and turns queries and keys on the way.
#include "attention/terms.cuh"
#include "cache/pages.cuh"
#include "cache/turn.cuh"
#include "ptx/grid.cuh"

constexpr int THREADS = 256;

struct AppendParams {
  Problem problem;
  Terms terms;
  Cache cache;
  Rows k, v;        // either may be null
  Turning queries;  // its angles serve the keys too
};

// For a whole block.
DEVICE void store_token(const AppendParams& p, Token token) {
  using Given = Piece<Config::new_type>;
  using Stored = Piece<Config::cache_type>;
  const CachedSequence sequence = p.cache.sequence(p.problem, token.sequence);
  if (sequence.faulty) return;
  const Slot slot = p.cache.slot(sequence.row, sequence.first_new + token.index, true);
  const bool bad = p.cache.has_bad_page<THREADS, 8>(sequence.row, sequence.first_used(), sequence.end(), threadIdx.x);
  if (__syncthreads_or(bad)) return;

  const u32 position = p.cache.rotary_starts ? p.cache.rotary_starts[token.sequence] + token.index : 0;
  const u32 key_pieces = p.k.data ? p.problem.head_dim / 8 : 0;
  const u32 pieces = key_pieces + (p.v.data ? p.problem.value_dim / 8 : 0);
  for (u32 i = threadIdx.x; i < p.problem.kv_heads * pieces; i += THREADS) {
    const bool is_key = i % pieces < key_pieces;
    const int head = i / pieces, piece = i % pieces - (is_key ? 0 : key_pieces);
    const auto* row = reinterpret_cast<const Given*>((is_key ? p.k : p.v).row(token.batch, head, token.row));
    auto* stored = reinterpret_cast<Stored*>((is_key ? p.cache.k : p.cache.v).row(slot.page, head, slot.token));
    const bool turns = is_key && p.queries.angles.turns(piece);
    if (Config::new_type == Config::cache_type && !turns) {
      stored[piece] = reinterpret_cast<const Stored*>(row)[piece];
      continue;
    }
    float x[8];
    if (turns) p.queries.angles.read(row, piece, position, x);
    else Given(row[piece]).read(x);
    if constexpr (Config::new_type != Config::cache_type) {
      const float descale = (is_key ? p.terms.k_descale : p.terms.v_descale).at(token.sequence, head);
      UNROLL for (int c = 0; c < 8; ++c) x[c] = __fdiv_rn(x[c], descale);
    }
    stored[piece] = Stored::of(x);
  }
}

// There is a block for each new token. Any further ones turn the queries.
extern "C" __global__ void __launch_bounds__(THREADS) NAMED(attn_append)(const __grid_constant__ AppendParams p) {
  await_previous_grid(), let_next_grid_start();
  const u64 tokens = p.cache.new_keys.count();
  if (blockIdx.x >= tokens) return p.queries.run((blockIdx.x - tokens) * THREADS + threadIdx.x);
  const Token token = p.cache.new_keys.token(blockIdx.x);
  if (token.is_used) store_token(p, token);
}

extern "C" __global__ void __launch_bounds__(THREADS) NAMED(attn_rotary)(const __grid_constant__ Turning p) {
  await_previous_grid(), let_next_grid_start();
  p.run(u64(blockIdx.x) * THREADS + threadIdx.x);
}
