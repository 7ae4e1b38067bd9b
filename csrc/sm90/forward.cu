// The forward pass on Hopper, in every precision.
//
// One thread takes query tiles from the schedule and streams their operands into shared memory. Each of C::groups
// warpgroups computes 64 of a tile's queries. Key tiles are visited last first: the masked ones then come at the
// start, and an attention sink at the end, where it cannot push the other keys' FP8 weights into underflow.
#include "attention/output.cuh"
#include "sm90/accumulator.cuh"
#include "sm90/queries.cuh"

template <class C>
DEVICE void load_operands(const ForwardParams& p, Storage<C>& shared) {
  using Shared = Storage<C>;
  const Problem& problem = p.problem;
  u32 n = 0, streamed = 0;  // query tiles and key tiles so far
  for (int index = p.schedule.first(); index < p.schedule.tiles; index = p.schedule.next(), ++n) {
    const QueryTile tile = p.schedule.tile(index);
    const int batch = u32(tile.batch_head) / problem.heads, head = u32(tile.batch_head) % problem.heads;
    const int kv_head = u32(head) / (u32(problem.heads) / problem.kv_heads);
    const int end_query = (ceil_div(problem.q_len, GROUP_ROWS) - tile.rank * C::groups) * GROUP_ROWS;
    const int first_query = end_query - C::groups * GROUP_ROWS;
    const int key_tiles = problem.key_tiles<KEY_BLOCK>(end_query - GROUP_ROWS, GROUP_ROWS).end;

    shared.query_ring.await_room(n);
    shared.works[n % Shared::WORKS] = {batch, head, kv_head, first_query, key_tiles};
    Barrier& queries = shared.query_ring.announce(n, C::groups * Shared::Queries::LOADED_BYTES);
    UNROLL for (int group = 0; group < C::groups; ++group) {
      shared.queries[n % C::query_stages][group].load(p.q, queries, batch, head, first_query + group * GROUP_ROWS);
    }

    const i64 kv_batch_head = i64(batch) * problem.kv_heads + kv_head;
    const float* key_scales = p.keys.scale + kv_batch_head * ceil_div(problem.k_len, KEY_BLOCK);
    _Pragma("unroll 1") for (int key_tile = key_tiles - 1; key_tile >= 0; --key_tile, ++streamed) {
      const float key_scale = Shared::INT8_SCORES ? __ldg(key_scales + key_tile) : 1;
      shared.key_ring.await_room(streamed);
      if constexpr (Shared::INT8_SCORES) shared.key_scales[streamed % C::stages] = key_scale;
      Barrier& keys = shared.key_ring.announce(streamed, Shared::Keys::LOADED_BYTES);
      shared.keys[streamed % C::stages].load(p.k, keys, batch, kv_head, key_tile * KEY_BLOCK);
      shared.value_ring.await_room(streamed);
      Barrier& values = shared.value_ring.announce(streamed, Shared::Values::LOADED_BYTES);
      const int value_row = key_tile * (Shared::FP8_VALUES ? C::head_dim : KEY_BLOCK);
      shared.values[streamed % C::stages].load(p.v, values, batch, kv_head, value_row);
    }
  }
  shared.query_ring.await_room(n);
  shared.works[n % Shared::WORKS].key_tiles = -1;
  shared.query_ring.announce(n, 0);
}

// One warpgroup's share of one query tile.
template <class C>
struct Attention {
  using Shared = Storage<C>;
  using RowSoftmax = typename Accumulator<C>::RowSoftmax;

  const ForwardParams& p;
  Shared& shared;
  const Turns<C::groups, C::turns>& turns;
  const u32 n;    // the tile's place in the query ring
  u32& streamed;  // the next key tile's place in the key and value rings
  const Work& work = shared.works[n % Shared::WORKS];
  const int first_query = uniform(work.first_query) + turns.group * GROUP_ROWS;
  RowSoftmax softmax;
  Accumulator<C> accumulator;

  DEVICE void run(int block_tiles) {
    const KeyTiles tiles = p.problem.template key_tiles<KEY_BLOCK>(first_query, GROUP_ROWS);
    if (tiles.end > 0) {
      attend(tiles, block_tiles);
    } else {
      shared.query_ring.release(n);
      skip(block_tiles, 0);
    }
    if (first_query >= 0) store(tiles.end);
  }

 private:
  DEVICE i64 kv_batch_head() const { return i64(uniform(work.batch)) * p.problem.kv_heads + uniform(work.kv_head); }
  DEVICE float& mean_score(int r) const { return shared.mean_scores[turns.group * GROUP_ROWS + first_row() + 8 * r]; }

  // Lets go of the key tiles that only other warpgroups see. All of them take one turn a tile, but for the last.
  DEVICE void skip(int from, int to) {
    _Pragma("unroll 1") for (int tile = from - 1; tile >= to; --tile, ++streamed) {
      shared.key_ring.await(streamed), shared.key_ring.release(streamed);
      shared.value_ring.await(streamed), shared.value_ring.release(streamed);
      if (tile > 0) turns.take(), turns.pass();
    }
  }

  DEVICE void attend(KeyTiles tiles, int block_tiles) {
    auto& query_tile = shared.queries[n % C::query_stages][turns.group];
    if (Shared::INT8_SCORES && p.lse) {
      const float2 products = Queries<C>::times(query_tile, p.keys.mean + kv_batch_head() * C::head_dim);
      if (quad_lane() == 0) mean_score(0) = products.x * p.problem.scale, mean_score(1) = products.y * p.problem.scale;
    }
    const Queries<C> queries(p, query_tile, turns.group);
    if constexpr (C::queries_in_registers) fence_async_proxy(), __syncwarp(), shared.query_ring.release(n);
    // The unmasked step takes the largest product for the largest score, which a negative scale makes untrue.
    const int unmasked_tiles = p.problem.scale < 0 ? 0 : tiles.whole;
    skip(block_tiles, tiles.end);

    u32 weights[RowSoftmax::WEIGHT_WORDS];
    auto key_scale = [&](u32 at) { return Shared::INT8_SCORES ? shared.key_scales[at % C::stages] : 1.f; };
    auto keys = [&](u32 at) -> auto& { return shared.keys[at % C::stages]; };
    auto values = [&](u32 at) -> auto& { return shared.values[at % C::stages]; };
    auto weigh = [&](u32(&scores)[KEY_BLOCK / 2], int tile, float scale, bool and_pack) {
      const float factor[2] = {queries.scale[0] * scale, queries.scale[1] * scale};
      auto visible = [&](int r) { return p.problem.visible_keys(first_query + first_row() + 8 * r) - tile * KEY_BLOCK; };
      softmax.step(scores, factor, tile >= unmasked_tiles, visible, [&] {
        if (and_pack) RowSoftmax::pack_weights(scores, weights);
      });
    };

    {
      u32 scores[KEY_BLOCK / 2];
      shared.key_ring.await(streamed);
      const float scale = key_scale(streamed);
      queries.start_scores(scores, keys(streamed));
      wgmma_wait<0>(), pin(scores), shared.key_ring.release(streamed);
      weigh(scores, tiles.end - 1, scale, true);
    }
    accumulator = {};
    // Each turn adds the previous tile's values and scores this tile's keys.
    _Pragma("unroll 1") for (int tile = tiles.end - 2; tile >= 0; --tile, ++streamed) {
      u32 scores[KEY_BLOCK / 2];
      const int added = tiles.end - 1 - tile;
      shared.value_ring.await(streamed), shared.key_ring.await(streamed + 1);
      const float scale = key_scale(streamed + 1);
      turns.take();
      if constexpr (C::overlap == 1) {
        queries.start_scores(scores, keys(streamed + 1));
        accumulator.start_adding(weights, values(streamed));
        turns.pass();
        wgmma_wait<1>(), pin(scores), shared.key_ring.release(streamed + 1);
        weigh(scores, tile, scale, false);
        accumulator.await(), shared.value_ring.release(streamed);
        RowSoftmax::pack_weights(scores, weights);
        accumulator.follow(softmax);
        accumulator.flush_if_due(shared, softmax, added);
      } else if constexpr (C::overlap == 2) {
        accumulator.start_adding(weights, values(streamed));
        queries.start_scores(scores, keys(streamed + 1));
        turns.pass();
        accumulator.await(), pin(scores), shared.key_ring.release(streamed + 1), shared.value_ring.release(streamed);
        weigh(scores, tile, scale, true);
        accumulator.follow(softmax);
        accumulator.flush_if_due(shared, softmax, added);
      } else {
        accumulator.start_adding(weights, values(streamed));
        if (C::overlap == 3) turns.pass();
        accumulator.await();
        queries.start_scores(scores, keys(streamed + 1));
        if (C::overlap != 3) turns.pass();
        shared.value_ring.release(streamed);
        if (!C::late_flush) accumulator.flush_if_due(shared, softmax, added);
        wgmma_wait<0>(), pin(scores), shared.key_ring.release(streamed + 1);
        weigh(scores, tile, scale, true);
        accumulator.follow(softmax);
        if (C::late_flush) accumulator.flush_if_due(shared, softmax, added);
      }
    }
    if constexpr (!C::queries_in_registers) shared.query_ring.release(n);
    shared.value_ring.await(streamed);
    accumulator.start_adding(weights, values(streamed));
    accumulator.await(), shared.value_ring.release(streamed++);
  }

  DEVICE void store(int tiles) {
    const float2 totals = accumulator.finish(shared, softmax, tiles);
    const float weight[2] = {totals.x, totals.y};
    normalize<C::head_dim>(accumulator.sum, weight);
    if constexpr (Shared::FP8_VALUES) dequantize<C::head_dim>(accumulator.sum, weight, p.values, kv_batch_head());
    UNROLL for (int r = 0; r < 2; ++r) {
      const int query = first_query + first_row() + 8 * r;
      const bool exists = query < p.problem.q_len;
      store_row<C::dtype, C::head_dim>(p.out.row(work.batch, work.head, query), accumulator.sum, r, exists);
      if (p.lse && exists && quad_lane() == 0) {
        const float lse = softmax.log_sum_exp(r, weight[r]) + (Shared::INT8_SCORES ? mean_score(r) : 0);
        p.lse[(i64(work.batch) * p.problem.heads + work.head) * p.problem.q_len + query] = weight[r] == 0 ? -infinity() : lse;
      }
    }
  }
};

template <class C>
DEVICE void compute(const ForwardParams& p, Storage<C>& shared, int group) {
  const Turns<C::groups, C::turns> turns(group);
  u32 streamed = 0;
  for (u32 n = 0;; ++n) {
    shared.query_ring.await(n);
    const int key_tiles = uniform(shared.works[n % Storage<C>::WORKS].key_tiles);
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
  const int group = uniform(threadIdx.x / GROUP_THREADS) - 1;
  if (group < 0) {
    shrink_registers<Config::groups == 2 ? 40 : 32>();
    if (uniform(threadIdx.x / 32) == 0 && elected()) load_operands(p, shared);
  } else {
    grow_registers<Config::groups == 2 ? 232 : Config::groups == 3 ? 160 : 112>();
    compute(p, shared, group);
  }
}
