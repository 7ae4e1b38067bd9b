// The forward pass on Hopper, in every precision.
//
// One thread loads, and each of C::groups warpgroups computes 64 of a tile's queries. Key tiles are visited last
// first: the masked ones then come at the start, and an attention sink at the end, where it cannot push the other
// keys' FP8 weights into underflow.
#include "attention/output.cuh"
#include "sm90/accumulator.cuh"
#include "sm90/loader.cuh"
#include "sm90/queries.cuh"

// One warpgroup's share of one query tile.
template <class C>
struct Attention {
  using Shared = Storage<C>;
  using RowSoftmax = typename Accumulator<C>::RowSoftmax;
  using Scores = u32[RowSoftmax::SCORES];
  // A wait costs nothing while a product runs. But with only two stages the next values are not there by then.
  static constexpr bool VALUES_EARLY = C::stages > 2;

  const ForwardParams& p;
  Shared& shared;
  const Turns<C::groups>& turns;
  const u32 n;    // the tile's place in the query ring
  u32& streamed;  // the next key tile's place in the key and value rings
  const Work& work = shared.work(n);
  // Negative if this warpgroup has no share.
  const int first_query = uniform(work.groups >> turns.group & 1 ? work.first_query + turns.group * GROUP_ROWS : -1);
  RowSoftmax softmax;
  Accumulator<C> accumulator;

  DEVICE void run(int block_tiles) {
    const KeyTiles tiles = p.problem.template key_tiles<KEY_BLOCK>(first_query, GROUP_ROWS);
    if (tiles.end > 0) {
      if (Shared::INT8_SCORES && p.lse) keep_mean_scores();
      const Queries<C> queries(p, shared.queries(n, turns.group), turns.group);
      if constexpr (C::queries_in_registers) fence_async_proxy(), __syncwarp(), shared.query_ring.release(n);
      skip(block_tiles, tiles.end);
      attend(queries, tiles);
    } else {
      shared.query_ring.release(n);
      skip(block_tiles, 0);
    }
    if (first_query >= 0) store();
  }

 private:
  DEVICE void attend(const Queries<C>& queries, KeyTiles tiles) {
    // An unmasked step takes the largest product for the largest score, which a negative scale makes untrue.
    const int unmasked_tiles = p.problem.scale < 0 ? 0 : tiles.whole;
    u32 weights[RowSoftmax::WEIGHT_WORDS];
    auto weigh = [&](Scores& scores, int tile, float key_scale, auto rescale) {
      const float factor[2] = {queries.scale[0] * key_scale, queries.scale[1] * key_scale};
      auto visible = [&](int r) { return p.problem.visible_keys(query(r)) - tile * KEY_BLOCK; };
      softmax.step(scores, factor, tile >= unmasked_tiles, visible, rescale);
      RowSoftmax::pack_weights(scores, weights);
    };

    Scores first;
    const float first_scale = await_keys(streamed);
    queries.start_scores(first, shared.keys(streamed));
    wgmma_wait<0>(), pin(first), shared.key_ring.release(streamed);
    weigh(first, tiles.end - 1, first_scale, [](auto) {});

    // Each turn adds the previous tile's values and scores this tile's keys.
    accumulator = {};
    if constexpr (VALUES_EARLY) shared.value_ring.await(streamed);
    _Pragma("unroll 1") for (int tile = tiles.end - 2; tile >= 0; --tile, ++streamed) {
      if constexpr (!VALUES_EARLY) shared.value_ring.await(streamed);
      turns.take();
      accumulator.template start_adding<C::late_steps>(weights, shared.values(streamed));
      const float key_scale = await_keys(streamed + 1);
      // The scores take over the weights' registers, all but those of the late steps.
      accumulator.template await_early<C::late_steps>();
      Scores scores;
      queries.start_scores(scores, shared.keys(streamed + 1));
      turns.pass();
      if constexpr (C::late_steps == 0) shared.value_ring.release(streamed);
      if constexpr (VALUES_EARLY) shared.value_ring.await(streamed + 1);
      accumulator.await(), pin(scores), shared.key_ring.release(streamed + 1);
      if constexpr (C::late_steps > 0) shared.value_ring.release(streamed);
      weigh(scores, tile, key_scale, [&](const float(&decay)[2]) { accumulator.rescale(decay); });
      accumulator.flush_if_due(shared, softmax);
    }

    if constexpr (!C::queries_in_registers) shared.query_ring.release(n);
    if constexpr (!VALUES_EARLY) shared.value_ring.await(streamed);
    accumulator.start_adding(weights, shared.values(streamed));
    accumulator.await(), shared.value_ring.release(streamed++);
  }

  // Lets go of the key tiles that only other warpgroups see. All of them take one turn a tile, but for the last.
  DEVICE void skip(int from, int to) {
    _Pragma("unroll 1") for (int tile = from - 1; tile >= to; --tile, ++streamed) {
      shared.key_ring.await(streamed), shared.key_ring.release(streamed);
      shared.value_ring.await(streamed), shared.value_ring.release(streamed);
      if (tile > 0) turns.take(), turns.pass();
    }
  }

  DEVICE void store() {
    const float2 totals = accumulator.finish(shared, softmax);
    const float weight[2] = {totals.x, totals.y};
    normalize<C::head_dim>(accumulator.sum, weight);
    if constexpr (Shared::FP8_VALUES) {
      await_previous_grid();
      dequantize<C::head_dim>(accumulator.sum, weight, p.values, work.kv_batch_head);
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = query(r);
      const bool exists = row < p.problem.q_len;
      store_row<C::dtype, C::head_dim>(p.out.row(work.batch, work.head, row), accumulator.sum, r, exists);
      if (p.lse && exists && quad_lane() == 0) {
        const float lse = softmax.log_sum_exp(r, weight[r]) + (Shared::INT8_SCORES ? mean_score(r) : 0);
        const i64 batch_head = i64(work.batch) * p.problem.heads + work.head;
        p.lse[batch_head * p.problem.q_len + row] = weight[r] == 0 ? -infinity() : lse;
      }
    }
  }

  // Removing K's mean takes the same amount from all of a row's scores. Only lse notices.
  DEVICE void keep_mean_scores() {
    await_previous_grid();
    const float* mean = p.keys.mean + i64(work.kv_batch_head) * C::head_dim;
    const float2 products = Queries<C>::times(shared.queries(n, turns.group), mean);
    if (quad_lane() == 0) mean_score(0) = products.x * p.problem.scale, mean_score(1) = products.y * p.problem.scale;
  }

  DEVICE float& mean_score(int r) const { return shared.mean_scores[turns.group * GROUP_ROWS + first_row() + 8 * r]; }
  DEVICE int query(int r) const { return first_query + first_row() + 8 * r; }

  // Returns the tile's scale.
  DEVICE float await_keys(u32 at) const {
    shared.key_ring.await(at);
    return Shared::INT8_SCORES ? shared.key_scale(at) : 1;
  }
};

template <class C>
DEVICE void compute(const ForwardParams& p, Storage<C>& shared, int group) {
  const Turns<C::groups> turns(group);
  u32 streamed = 0;
  for (u32 n = 0;; ++n) {
    shared.query_ring.await(n);
    const int key_tiles = uniform(shared.work(n).key_tiles);
    if (key_tiles < 0) return;
    Attention<C>{p, shared, turns, n, streamed}.run(key_tiles);
  }
}

extern "C" __global__ void __launch_bounds__(GROUP_THREADS * (Config::groups + 1), 1)
attn_forward(const __grid_constant__ ForwardParams p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Storage<Config>) <= Config::shared_bytes);
  auto& shared = *reinterpret_cast<Storage<Config>*>(memory);
  shared.init();
  // Four warpgroups start with 128 registers a thread, and the loading one gives most of its own to the others.
  static_assert(Config::groups == 3);
  constexpr int LOADING_REGISTERS = 32, COMPUTING_REGISTERS = 160;
  const int group = uniform(threadIdx.x / GROUP_THREADS) - 1;
  if (group < 0) {
    shrink_registers<LOADING_REGISTERS>();
    if (uniform(threadIdx.x / 32) == 0 && elected()) Loader<Config>{p, shared}.run();
  } else {
    grow_registers<COMPUTING_REGISTERS>();
    compute(p, shared, group);
  }
}
