// The forward pass on Hopper, in every precision.
//
// One warpgroup loads, and each of C::groups others computes 64 of a tile's queries. Key tiles are visited last
// first, so that an attention sink comes at the end, where it cannot push the other keys' FP8 weights into underflow.
#include "sm90/gatherer.cuh"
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
  const int first_tile = share.work.first_tile;
  const int foreign_key = first_foreign_key();
  RowSoftmax softmax;
  Accumulator<C> accumulator;

  DEVICE void run() {
    int tile = share.work.last_tile;
    if (share.tiles.end > 0) {
      const Queries<C> queries = share.prepare_queries(shared.queries(n, turns.group));
      if constexpr (C::queries_in_registers && !C::totals_replace_queries) release_queries();
      if constexpr (Shared::MASK) {
        while ((tile = skip(tile)) >= first_tile) tile = attend(queries, tile);
        if constexpr (!C::queries_in_registers) shared.query_ring.release(n);
      } else {
        tile = attend(queries, skip(tile));
      }
    } else if constexpr (!C::totals_replace_queries) {
      shared.query_ring.release(n);
    }
    skip(tile);
    if (share.first_query >= 0) share.store(accumulator, softmax);
    if constexpr (C::totals_replace_queries) release_queries();
  }

 private:
  // Takes the key tiles from `tile` down for as long as this warpgroup sees them, and returns the next. Only a mask
  // can leave it more than one such run.
  DEVICE int attend(const Queries<C>& queries, int tile) {
    u32 weights[RowSoftmax::WEIGHT_WORDS];
    auto rescale = [&](const float(&decay)[2]) { accumulator.rescale(decay); };
    auto weigh = [&](Scores& scores, const KeyNote& note, const auto& mask, auto rescale) {
      float factor[2] = {queries.scale[0] * note.scale, queries.scale[1] * note.scale};
      share.weigh(scores, factor, mask, softmax, rescale, weights);
      share.fetch_bias(note.next, note.next_patches);
    };

    Scores first;
    KeyNote note = await_keys(streamed, tile);
    queries.start_scores(first, shared.keys(streamed));
    share.fetch_bias(tile, note.patches);
    const auto first_mask = share.tile_mask(tile, note);
    wgmma_wait<0>(), pin(first), shared.key_ring.release(streamed);
    if constexpr (Shared::MASK) weigh(first, note, first_mask, rescale), accumulator.flush_if_due(shared, softmax);
    else weigh(first, note, first_mask, [](auto) {}), accumulator = {};
    if constexpr (!Shared::FP8_VALUES && !Shared::CACHE) clear_foreign_values(tile);

    // Each turn adds the previous tile's values and scores this tile's keys.
    if constexpr (VALUES_EARLY) shared.value_ring.await(streamed);
    auto goes_on = [&] { return Shared::MASK ? share.sees(tile, note.next_patches) : tile >= share.tiles.begin; };
    _Pragma("unroll 1") for (tile = note.next; goes_on(); tile = note.next, ++streamed) {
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
      const auto mask = share.tile_mask(tile, note);
      if constexpr (VALUES_EARLY) shared.value_ring.await(streamed + 1);
      accumulator.await(), pin(scores), shared.key_ring.release(streamed + 1);
      if constexpr (C::late_steps > 0) shared.value_ring.release(streamed);
      weigh(scores, note, mask, rescale);
      accumulator.flush_if_due(shared, softmax);
    }

    if constexpr (!C::queries_in_registers && !Shared::MASK) shared.query_ring.release(n);
    if constexpr (!VALUES_EARLY) shared.value_ring.await(streamed);
    accumulator.start_adding(weights, shared.values(streamed));
    accumulator.await(), shared.value_ring.release(streamed++);
    turn_before(tile);
    return tile;
  }

  // Lets go of the key tiles from `tile` down for as long as only other warpgroups see them, and returns the next.
  DEVICE int skip(int tile) {
    _Pragma("unroll 1") for (; tile >= first_tile; ++streamed) {
      if (!Shared::MASK && share.sees(tile, 0)) break;
      const KeyNote note = await_keys(streamed, tile);
      if (Shared::MASK && share.sees(tile, note.patches)) break;
      shared.key_ring.release(streamed);
      shared.value_ring.await(streamed), shared.value_ring.release(streamed);
      turn_before(tile = note.next);
    }
    return tile;
  }

  DEVICE void turn_before(int tile) const {
    if (tile >= first_tile) turns.take(), turns.pass();
  }

  DEVICE KeyNote await_keys(u32 at, int tile) const {
    shared.key_ring.await(at);
    const KeyNote& note = shared.key_note(at);
    const float scale = C::quantized_keys ? note.scale : 1;
    if constexpr (Shared::MASK) return {scale, note.next, note.patches, note.next_patches};
    else return {scale, tile - 1};
  }

  // Where the keys of another sequence, or unused ones, would begin. Past the tensor's end there are only zeros.
  DEVICE int first_foreign_key() const {
    const Span span = share.work.sequence.keys;
    return span.start + span.length < p.problem.keys.total ? span.length : 0x7fffffff;
  }

  // A weight of zero does not cancel a NaN. Only the first tile of a run can reach past the sequence's end.
  DEVICE void clear_foreign_values(int tile) const {
    if (__builtin_expect(foreign_key - tile * C::keys >= C::keys, 1)) return;
    shared.value_ring.await(streamed);
    shared.values(streamed).template clear_from<C::groups>(foreign_key - tile * C::keys, turns.group);
  }

  DEVICE void release_queries() const { fence_async_proxy(), __syncwarp(), shared.query_ring.release(n); }
};

template <class C>
DEVICE void load(const ForwardParams& p, Storage<C>& shared) {
  if constexpr (Storage<C>::CACHE) Gatherer<C>{p, shared}.run();
  else if (uniform(threadIdx.x / 32) == 0 && elected()) Loader<C>{p, shared}.run();
}

template <class C>
DEVICE void compute(const ForwardParams& p, Storage<C>& shared, int group) {
  const Turns<C::groups> turns(group);
  u32 streamed = 0;
  for (u32 n = 0;; ++n) {
    shared.query_ring.await(n);
    if (shared.work(n).groups == 0) return;
    Attention<C>{p, shared, turns, n, streamed}.run();
    __syncwarp();  // or ptxas takes the whole loop to be divergent, and uses no uniform registers
  }
}

extern "C" __global__ void __launch_bounds__(GROUP_THREADS * (Config::groups + 1), 1)
NAMED(attn_forward)(const __grid_constant__ ForwardParams p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Storage<Config>) <= Config::shared_bytes);
  auto& shared = *reinterpret_cast<Storage<Config>*>(memory);
  shared.init();
  // Four warpgroups start with 128 registers a thread, or three with 168. The loading one gives most of its own away.
  static_assert(Config::groups == 2 || Config::groups == 3);
  constexpr int LOADING_REGISTERS = Config::groups == 3 ? 32 : 40;
  constexpr int COMPUTING_REGISTERS = Config::groups == 3 ? 160 : 232;
  const int group = uniform(threadIdx.x / GROUP_THREADS) - 1;
  if (group < 0) {
    shrink_registers<LOADING_REGISTERS>();
    load(p, shared);
  } else {
    grow_registers<COMPUTING_REGISTERS>();
    compute(p, shared, group);
  }
}
