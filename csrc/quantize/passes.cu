// Makes the quantized forms: of K, of V, of both, or of Q.
//
// Each block passes twice over its part of a head. The first pass tallies it. The second rounds it backwards, and so
// starts with the tiles that are still in shared memory. Between them a cluster, which has the whole head, meets at a
// barrier. For a few long heads, packed ones, or on another card than Hopper, each pass is a launch of its own instead.
// Queries, keys whose mean is given, and values that are FP8 already need only the second.
#include "quantize/forms.cuh"

// Memory would stand idle while the blocks round. So each asks L2 for the first tile of the one that will replace it.
DEVICE void prefetch_for_successor(const QuantizeParams& p) {
  if (Config::packed || blockIdx.x + p.resident >= gridDim.x) return;
  const Part next(p, blockIdx.x + p.resident);
  const int key = next.first_tile * KEY_BLOCK + threadIdx.x / 2;
  if (next.tiles == 0 || key >= next.span.length) return;
  const char* row = (next.of_values ? p.v : p.k).row(next.batch, next.head, next.span.start + key);
  const int bytes = (next.of_values ? p.value_dim : p.key_dim) * bytes_of(Config::dtype);
  _Pragma("unroll 1") for (int at = threadIdx.x % 2 * 128; at < bytes; at += 256) prefetch<128>(row + at);
}

template <class Form>
DEVICE void quantize(const QuantizeParams& p, const Part& part) {
  using Reader = typename Form::Reader;
  using Statistic = typename Form::Statistic;
  constexpr int STAGES = Config::stages;
  extern __shared__ uint4 memory[];
  __shared__ Form form;
  auto tile = [&](u32 i) -> auto& { return reinterpret_cast<typename Reader::Tile*>(memory)[i % STAGES]; };
  // Every step commits one group of copies, so the one that it needs is always STAGES back.
  auto load = [&](int i, bool once) {
    if (u32(i) < part.tiles) Reader{p, part}.start_loading(tile(i), part.first_tile + i, once);
    commit_copies();
  };
  constexpr bool HAS_STATISTIC = !Config::queries && Config::dtype != Dtype::e4m3;
  const int first_kept = p.round ? part.tiles - STAGES : part.tiles;
  _Pragma("unroll 1") for (int i = 0; i < STAGES; ++i) {
    load(p.tally ? i : part.tiles - 1 - i, !p.tally || i >= first_kept);
  }

  if (HAS_STATISTIC && p.tally) {
    Tally<Statistic, Reader::STORED> tally(part);
    _Pragma("unroll 1") for (int i = 0; i < part.tiles; ++i) {
      await_copies<STAGES - 1>(), __syncthreads();
      tally.add(p, part, tile(i), part.first_tile + i);
      if (i + STAGES < part.tiles) __syncthreads();
      load(i + STAGES, i + STAGES >= first_kept);
    }
    if (!HOPPER || !p.round) return;
    if constexpr (HOPPER) cluster_sync();
  } else {
    await_previous_grid();
  }

  const u32 statistic = HAS_STATISTIC && p.tallies ? joined<Statistic, Reader::STORED>(p, part) : 0;
  if (threadIdx.x < Reader::STORED) form.prepare(p, part, threadIdx.x, statistic);
  __syncthreads();
  prefetch_for_successor(p);

  _Pragma("unroll 1") for (int i = part.tiles - 1; i >= 0; --i) {
    await_copies<STAGES - 1>();
    form.round(p, part, tile(i), part.first_tile + i);
    load(i - STAGES, true);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, Config::blocks)
NAMED(attn_quantize)(const __grid_constant__ QuantizeParams p) {
  let_next_grid_start();
  if (blockIdx.x == 0 && p.round) p.zeros.write();
  const Part part(p, blockIdx.x);
  if (part.tiles == 0) return;
  if constexpr (Config::queries) {
    quantize<QueryForm<Config::key_width>>(p, part);
  } else if (part.of_values) {
    if constexpr (Config::value_width > 0) quantize<ValueForm<Config::value_width>>(p, part);
  } else {
    if constexpr (Config::key_width > 0) quantize<KeyForm<Config::key_width>>(p, part);
  }
}
