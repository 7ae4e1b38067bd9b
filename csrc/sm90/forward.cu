// The forward pass on Hopper, in every precision.
//
// One thread loads, and each of C::groups warpgroups computes 64 of a tile's queries. Key tiles are visited last
// first: the masked ones then come at the start, and an attention sink at the end, where it cannot push the other
// keys' FP8 weights into underflow.
#include "sm90/loader.cuh"
#include "sm90/share.cuh"

// One warpgroup's way through one query tile. Between any two of the tile's key tiles every warpgroup takes a turn.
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
  const Share<C> share{p, shared, shared.work(n), turns.group};
  RowSoftmax softmax;
  Accumulator<C> accumulator;

  DEVICE void run() {
    const KeyTiles tiles = share.key_tiles();
    int tile = uniform(share.work.last_tile);
    if (tiles.end > 0) {
      const Queries<C> queries = share.prepare_queries(shared.queries(n, turns.group));
      if constexpr (C::queries_in_registers && !C::totals_replace_queries) release_queries();
      if constexpr (!Shared::MASK) tile = skip(tile, tiles.end);
      tile = attend(queries, tiles, tile);
      turn_before(tile);
    } else if constexpr (!C::totals_replace_queries) {
      shared.query_ring.release(n);
    }
    skip(tile, uniform(share.work.first_tile));
    if (share.first_query >= 0) share.store(accumulator, softmax, tiles.end > 0);
    if constexpr (C::totals_replace_queries) release_queries();
  }

 private:
  // From `tile` down. Like `skip`, it returns the first tile that it leaves.
  DEVICE int attend(const Queries<C>& queries, const KeyTiles& tiles, int tile) {
    u32 weights[RowSoftmax::WEIGHT_WORDS];
    auto weigh = [&](Scores& scores, const KeyNote& note, const auto& mask, auto rescale) {
      float factor[2] = {queries.scale[0] * note.scale, queries.scale[1] * note.scale};
      share.weigh(scores, factor, mask, softmax, rescale, weights);
      share.fetch_bias(note.next, note.next_patches);
    };

    Scores first;
    KeyNote note = await_keys(streamed, tile);
    queries.start_scores(first, shared.keys(streamed));
    share.fetch_bias(tile, note.patches);
    const auto first_mask = share.tile_mask(tiles, tile, note);
    wgmma_wait<0>(), pin(first), shared.key_ring.release(streamed);
    weigh(first, note, first_mask, [](auto) {});
    if constexpr (!Shared::FP8_VALUES) clear_foreign_values(tile);

    // Each turn adds the previous tile's values and scores this tile's keys.
    accumulator = {};
    if constexpr (VALUES_EARLY) shared.value_ring.await(streamed);
    _Pragma("unroll 1") for (tile = note.next; tile >= tiles.begin; tile = note.next, ++streamed) {
      if constexpr (!VALUES_EARLY) shared.value_ring.await(streamed);
      turns.take();
      accumulator.template start_adding<C::late_steps>(weights, shared.values(streamed));
      note = await_keys(streamed + 1, tile);
      // The scores take over the weights' registers, all but those of the late steps.
      accumulator.template await_early<C::late_steps>();
      Scores scores;
      queries.start_scores(scores, shared.keys(streamed + 1));
      turns.pass();
      if constexpr (C::late_steps == 0) shared.value_ring.release(streamed);
      const auto mask = share.tile_mask(tiles, tile, note);
      if constexpr (VALUES_EARLY) shared.value_ring.await(streamed + 1);
      accumulator.await(), pin(scores), shared.key_ring.release(streamed + 1);
      if constexpr (C::late_steps > 0) shared.value_ring.release(streamed);
      weigh(scores, note, mask, [&](const float(&decay)[2]) { accumulator.rescale(decay); });
      accumulator.flush_if_due(shared, softmax);
    }

    if constexpr (!C::queries_in_registers) shared.query_ring.release(n);
    if constexpr (!VALUES_EARLY) shared.value_ring.await(streamed);
    accumulator.start_adding(weights, shared.values(streamed));
    accumulator.await(), shared.value_ring.release(streamed++);
    return tile;
  }

  // Lets go of the key tiles, from `tile` down to `last`, that only other warpgroups see.
  DEVICE int skip(int tile, int last) {
    _Pragma("unroll 1") for (; tile >= last; ++streamed) {
      tile = await_keys(streamed, tile).next;
      shared.key_ring.release(streamed);
      shared.value_ring.await(streamed), shared.value_ring.release(streamed);
      turn_before(tile);
    }
    return tile;
  }

  DEVICE void turn_before(int tile) const {
    if (tile >= uniform(share.work.first_tile)) turns.take(), turns.pass();
  }

  DEVICE KeyNote await_keys(u32 at, int tile) const {
    shared.key_ring.await(at);
    const KeyNote& note = shared.key_note(at);
    const float scale = C::quantized_keys ? note.scale : 1;
    if constexpr (Shared::MASK) return {scale, note.next, note.patches, note.next_patches};
    else return {scale, tile - 1};
  }

  // A weight of zero does not cancel a NaN. Only the tile that is visited first can reach past the sequence's end.
  DEVICE void clear_foreign_values(int tile) const {
    const Span span = share.work.sequence.keys;
    const int own = span.length - tile * C::keys;
    if (!uniform(own < C::keys && span.start + span.length < p.problem.keys.total)) return;
    shared.value_ring.await(streamed);
    shared.values(streamed).template clear_from<C::groups>(own, turns.group);
  }

  DEVICE void release_queries() const { fence_async_proxy(), __syncwarp(), shared.query_ring.release(n); }
};

template <class C>
DEVICE void compute(const ForwardParams& p, Storage<C>& shared, int group) {
  const Turns<C::groups> turns(group);
  u32 streamed = 0;
  for (u32 n = 0;; ++n) {
    shared.query_ring.await(n);
    if (uniform(shared.work(n).groups) == 0) return;
    Attention<C>{p, shared, turns, n, streamed}.run();
    __syncwarp();  // or ptxas takes the whole loop to be divergent, and uses no uniform registers
  }
}

extern "C" __global__ void __launch_bounds__(GROUP_THREADS * (Config::groups + 1), 1)
attn_forward(const __grid_constant__ ForwardParams p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Storage<Config>) <= Config::shared_bytes);
  auto& shared = *reinterpret_cast<Storage<Config>*>(memory);
  shared.init();
  // Four warpgroups start with 128 registers a thread, or three with 168. The loading one gives most of its own away.
  static_assert(Config::groups == 2 || Config::groups == 3);
  constexpr int LOADING_REGISTERS = Config::groups == 3 ? 32 : 40, COMPUTING_REGISTERS = Config::groups == 3 ? 160 : 232;
  const int group = uniform(threadIdx.x / GROUP_THREADS) - 1;
  if (group < 0) {
    shrink_registers<LOADING_REGISTERS>();
    if (uniform(threadIdx.x / 32) == 0 && elected()) Loader<Config>{p, shared}.run();
  } else {
    grow_registers<COMPUTING_REGISTERS>();
    compute(p, shared, group);
  }
}
