// The passes over the queries before and after the backward's main loop. A warp takes one run of rows.
#include "attention/rotation.cuh"
#include "attention/terms.cuh"
#include "gradient/rows.cuh"
#include "ptx/grid.cuh"

constexpr int WARPS = 4;
constexpr float FAR_SCORE = 256;  // below it one fused multiply-add makes an exponent that is good to 1e-4

// Pointers that a call has no use for are null.
struct PassParams {
  Problem problem;
  Terms terms;
  Runs runs;
  Rows q, out, grad_out, grad_q;
  const float *lse, *remainder, *grad_lse;
  float* deltas;
  u32* jobs_taken;
  QuantizedKeys keys;
  QuantizedValues values;
  char *query_codes, *gradient_codes;  // a row for each of the runs' rows
};

// Warps take the runs from the last back, since L2 then holds what the main loop needs first, and what it wrote last.
// Neighbours take the same rows of several heads, which may be adjacent in memory.
struct Run {
  const PassParams& p;
  const i64 after = i64(blockIdx.x) * WARPS + threadIdx.x / 32, number = max(p.runs.count - 1 - after, i64(0));
  const i64 rows = number / p.problem.heads;
  const int head = number % p.problem.heads, batch = rows / p.runs.slots, slot = rows % p.runs.slots - Config::packed;
  const i64 plane = i64(batch) * p.problem.heads + head, index = plane * p.runs.slots + slot + Config::packed;
  const int sequence = Config::packed ? p.problem.queries.sequence_of<RUN_ROWS>(slot) : batch;
  const Span span = p.problem.queries.span<Config::packed>(sequence);
  const int first_row = RUN_ROWS * (slot - (Config::packed ? p.problem.queries.first_slot<RUN_ROWS>(sequence) : 0));

  DEVICE bool exists() const { return after < p.runs.count && first_row < span.rows; }
  DEVICE char* row(const Rows& tensor, int i) const { return tensor.row(batch, head, span.start + first_row + i); }
  DEVICE i64 kv_head() const {
    return i64(sequence) * p.problem.kv_heads + head / (p.problem.heads / p.problem.kv_heads);
  }
  DEVICE RunSums& sums(int slice) const { return p.runs.sums[slice * p.runs.count + index]; }
};

// One of a thread's two rows. The quad divides its channels.
struct Row {
  const PassParams& p;
  const Run& run;
  const int i;
  const i64 at = run.plane * p.problem.queries.total + run.span.start + run.first_row + i;  // in lse
  const bool exists = run.first_row + i < run.span.rows;
  const float lse = exists ? p.lse[at] : 0, remainder = exists ? p.remainder[at] : 0;
  const float grad_lse = exists && p.grad_lse ? p.grad_lse[at] : 0;
  const bool has_keys = p.problem.keys.span<Config::packed>(run.sequence).length > 0;
  const bool is_live = (run.first_row + i < run.span.length) & (lse != -infinity()) & has_keys;

  // Calls action(piece, dO, out) for each of the thread's pieces of eight channels.
  template <class Action>
  DEVICE void for_each_piece(Action action) const {
    UNROLL for (int step = 0; step < Config::value_dim / 32; ++step) {
      const int piece = 4 * step + quad_lane();
      const bool is_there = is_live && 8 * piece < p.problem.value_dim;
      // Whether a row is live is known only once its lse has come, so the loads do not ask.
      auto read = [&](const Rows& x) {
        const uint4* row = reinterpret_cast<const uint4*>(run.row(x, exists ? i : 0));
        const uint4 words = load_global(row + (8 * piece < p.problem.value_dim ? piece : 0));
        return is_there ? words : uint4{};
      };
      float gradient[8], out[8];
      unpack<Config::dtype>(read(p.grad_out), gradient), unpack<Config::dtype>(read(p.out), out);
      action(piece, is_there, gradient, out);
    }
  }

  DEVICE float gradient_times_out() const {
    float sum = 0;
    for_each_piece([&](int, bool, const float(&gradient)[8], const float(&out)[8]) {
      UNROLL for (int c = 0; c < 8; ++c) sum = fmaf(gradient[c], out[c], sum);
    });
    return sum_over<4>(sum);
  }

  // Rounds dO for its product with V's codes. Returns the row's scale, and the rounded dO times out and V's center.
  DEVICE float3 quantize_gradient() const {
    const i64 channels = run.kv_head() * p.problem.value_dim;
    float range = SMALLEST_RANGE, times_out = 0, times_center = 0;
    for_each_piece([&](int piece, bool is_there, const float(&gradient)[8], const float(&)[8]) {
      UNROLL for (int c = 0; is_there && c < 8; ++c) {
        range = max_nan(range, fabsf(gradient[c] * p.values.scale[channels + 8 * piece + c]));
      }
    });
    const float scale = max_over<4>(range) / FP8_LIMIT, inverse = 1 / scale;
    auto* codes = reinterpret_cast<uint2*>(p.gradient_codes + (run.index * RUN_ROWS + i) * Config::value_dim);
    for_each_piece([&](int piece, bool is_there, const float(&gradient)[8], const float(&out)[8]) {
      float x[8] = {};
      UNROLL for (int c = 0; is_there && c < 8; ++c) {
        const float value_scale = p.values.scale[channels + 8 * piece + c];
        x[c] = nearest_e4m3(gradient[c] * value_scale * inverse);
        // A channel that hardly varies has a tiny scale and no code, but its center still counts.
        const float rounded = fabsf(x[c]) < 0x1p-6f ? gradient[c] : __fdividef(x[c] * scale, value_scale);
        times_out = fmaf(rounded, out[c], times_out);
        times_center = fmaf(rounded, p.values.center[channels + 8 * piece + c], times_center);
      }
      codes[piece] = {pack_e4m3(x[0], x[1], x[2], x[3]), pack_e4m3(x[4], x[5], x[6], x[7])};
    });
    return {scale, sum_over<4>(times_out), sum_over<4>(times_center)};
  }

  // Writes the facts that every precision has, and returns the row's delta. The main loop's scores lack `removed`, and
  // its dO . v lacks `center`.
  DEVICE float describe(RunFacts<false>& facts, float times_out, float removed, float center, u32& flags) const {
    const float delta = times_out - grad_lse, base = lse - removed;
    const bool is_far = is_live && fabsf(base) >= FAR_SCORE;
    flags |= (is_live ? 0 : 1 << i) | (is_far ? facts.FAR : 0);
    if (quad_lane() == 0) {
      facts.top[i] = is_far ? base : 0, facts.delta[i] = is_live ? delta - center : 0;
      facts.offset[i] = is_live ? -LOG2_E * (remainder + (is_far ? 0 : base)) : -infinity();
      if (exists && p.deltas) p.deltas[at] = delta;
    }
    return delta;
  }
};

DEVICE void describe(const PassParams&, const Run&, const Row (&rows)[2], RunFacts<false>& facts, u32& flags) {
  const float times_out[2] = {rows[0].gradient_times_out(), rows[1].gradient_times_out()};
  UNROLL for (int r = 0; r < 2; ++r) rows[r].describe(facts, times_out[r], 0, 0, flags);
}

// Q is rounded exactly as in the forward kernel.
DEVICE void describe(const PassParams& p, const Run& run, const Row (&rows)[2], RunFacts<true>& facts, u32& flags) {
  const int t = quad_lane(), channels = p.problem.head_dim;
  auto load = [&](int b, u32(&a)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int channel = 16 * b + i / 2 * 8;
      const u32* pairs = reinterpret_cast<const u32*>(run.row(p.q, rows[i % 2].i));
      a[i] = rows[i % 2].is_live && channel < channels ? pairs[channel / 2 + t] : 0;
    }
  };
  const float* mean = p.keys.mean + run.kv_head() * channels;
  const int mean_channels = run.span.length && rows[0].has_keys ? channels : 0;
  const float2 times_mean = times_vector<Config::dtype, Config::head_dim>(load, mean, mean_channels);
  const RotatedRows<Config::dtype, Config::head_dim> rotated(load, [](int) { return float4{}; });
  UNROLL for (int r = 0; r < 2; ++r) {
    const Row& row = rows[r];
    u32 words[Config::head_dim / 16];
    const float query_scale = rotated.quantize<Dtype::e4m3>(r, max_over<4>(rotated.range(r)), words);
    u32* codes = reinterpret_cast<u32*>(p.query_codes + (run.index * RUN_ROWS + row.i) * Config::head_dim);
    UNROLL for (int b = 0; b < Config::head_dim / 16; ++b) codes[4 * b + t] = words[b];

    const float mean_score = row.is_live ? (r ? times_mean.y : times_mean.x) * p.problem.scale : 0;
    const auto [gradient_scale, times_out, center] = row.quantize_gradient();
    const float removed = Config::softcap ? 0 : mean_score;
    const float delta = row.describe(facts, times_out, removed, Config::dropout ? 0 : center, flags);
    if (t > 0) continue;
    const bool sinks = p.terms.sinks && row.is_live;
    const float sunk = sinks ? __expf(p.terms.sinks[run.head] - row.lse - row.remainder) : 0;
    facts.query_scale[row.i] = p.problem.scale * query_scale, facts.mean_score[row.i] = mean_score;
    facts.gradient_scale[row.i] = gradient_scale, facts.center[row.i] = center;
    facts.score_gradients[row.i] = row.is_live ? fmaf(sunk, delta, row.grad_lse) : 0;
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 4)
NAMED(attn_backward_prepare)(const __grid_constant__ PassParams p) {
  let_next_grid_start();
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    *p.jobs_taken = 0;
    if (p.runs.turns) p.runs.turns[0] = 0;  // the main loop's first look at a turn, though there may be no such run
  }
  const Run run{p};
  if (!run.exists()) return;
  u32 flags = 0;
  describe(p, run, {{p, run, quad()}, {p, run, quad() + 8}}, p.runs.facts[run.index], flags);
  reinterpret_cast<uint4&>(p.runs.facts[run.index].flags) = {__reduce_or_sync(WHOLE_WARP, flags)};
  UNROLL for (int slice = 0; slice < SLICES; ++slice) {
    if (p.runs.turns) {
      p.runs.turns[slice * p.runs.count + run.index] = 0;
      continue;
    }
    float4* const words = run.sums(slice).words[0][0] + lane();
    UNROLL for (int i = 0; i < sizeof(RunSums) / sizeof(float4); i += 32) words[i] = {};
  }
}

// With FP8 and no softcap the main loop took K less its mean.
DEVICE void add_mean(const Run&, const RunFacts<false>&, int, int, float (&)[8]) {}
DEVICE void add_mean(const Run& run, const RunFacts<true>& facts, int i, int channel, float (&x)[8]) {
  const float amount = facts.score_gradients[i];
  if (Config::softcap || amount == 0) return;
  const float* mean = run.p.keys.mean + run.kv_head() * run.p.problem.head_dim + channel;
  UNROLL for (int c = 0; c < 8; ++c) x[c] = fmaf(mean[c], amount, x[c]);
}

// A thread turns half of eight words into eight channels of two rows, for each part and each half of the run.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
NAMED(attn_backward_finish)(const __grid_constant__ PassParams p) {
  const Run run{p};
  await_previous_grid(), let_next_grid_start();
  if (!run.exists()) return;
  const int t = lane() % 4, upper = lane() / 4 % 2, warp = lane() / 8;
  UNROLL for (int part = 0; part < Config::head_dim / 64; ++part) {
    const int slice = part / PARTS, channel = 64 * part + 16 * warp + 8 * upper;
    const bool is_written = !p.runs.turns || p.runs.turns[slice * p.runs.count + run.index] > 0;
    float x[4][8];
    UNROLL for (int n = 0; n < 16; ++n) {
      const int half = n / 8, c = n % 8;
      const float4& word = run.sums(slice).words[part % PARTS][half][32 * warp + 4 * c + t];
      const float2 pair = is_written ? reinterpret_cast<const float2*>(&word)[upper] : float2{};
      x[2 * half][c] = pair.x, x[2 * half + 1][c] = pair.y;
    }
    UNROLL for (int n = 0; n < 4; ++n) {
      const int i = n / 2 * 8 + 2 * t + n % 2;
      if (run.first_row + i >= run.span.rows || channel >= p.problem.head_dim) continue;
      add_mean(run, p.runs.facts[run.index], i, channel, x[n]);
      const float scale = p.problem.scale;
      auto pair = [&](int c) { return narrow<Config::dtype>(x[n][c] * scale, x[n][c + 1] * scale); };
      *reinterpret_cast<uint4*>(run.row(p.grad_q, i) + 2 * channel) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}

struct JoinParams {
  Rows shares[2], sums[2];  // of dK and dV; the former have a head for each bundle
  int channels[2], tokens, kv_heads, bundles;  // the last of one KV head
};

// Adds up the bundles' dK and dV. A block takes one run of the keys of one head.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
NAMED(attn_backward_join)(const __grid_constant__ JoinParams p) {
  constexpr int PIECES = WIDTH / 8;
  const u32 runs = ceil_div(p.tokens, RUN_ROWS), plane = blockIdx.x / runs;
  const int batch = plane / p.kv_heads, head = plane % p.kv_heads, piece = threadIdx.x % PIECES;
  await_previous_grid();
  UNROLL for (int which = 0; which < 2; ++which) {
    UNROLL for (int i = 0; i < RUN_ROWS; i += 32 * WARPS / PIECES) {
      const int token = blockIdx.x % runs * RUN_ROWS + i + threadIdx.x / PIECES;
      if (token >= p.tokens || 8 * piece >= p.channels[which]) continue;
      float sum[8] = {};
      _Pragma("unroll 4") for (int bundle = head * p.bundles; bundle < (head + 1) * p.bundles; ++bundle) {
        float x[8];
        unpack<Config::dtype>(reinterpret_cast<const uint4*>(p.shares[which].row(batch, bundle, token))[piece], x);
        UNROLL for (int c = 0; c < 8; ++c) sum[c] += x[c];
      }
      auto pair = [&](int c) { return narrow<Config::dtype>(sum[c], sum[c + 1]); };
      reinterpret_cast<uint4*>(p.sums[which].row(batch, head, token))[piece] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}
