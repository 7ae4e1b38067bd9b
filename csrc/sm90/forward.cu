// The forward pass on Hopper, in every precision.
//
// One warpgroup loads, and each of C::groups others computes 64 of a tile's queries. Key tiles are visited last
// first, so that an attention sink comes at the end, where it cannot push the other keys' FP8 weights into underflow.
#include "sm90/gatherer.cuh"
#include "sm90/loader.cuh"
#include "sm90/result.cuh"

// One warpgroup's way through one query tile. Between any two of the tile's key tiles every warpgroup takes a turn.
template <class C>
struct Attention {
  using Shared = Storage<C>;
  using RowSoftmax = typename Accumulator<C>::RowSoftmax;
  using Scores = u32[RowSoftmax::SCORES];
  using Weights = u32[RowSoftmax::WEIGHT_WORDS];
  // A wait costs nothing while a product runs. But with only two stages the next values are not there by then.
  static constexpr bool VALUES_EARLY = C::stages > 2;
  // When the room of the queries comes free.
  enum Moment { PREPARED, SCORED, DELIVERED, STORED };
  static constexpr Moment ROOM_FREE = C::stages_output ? STORED : C::totals_replace_queries ? DELIVERED
                                      : C::queries_in_registers ? PREPARED : SCORED;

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
  bool holds_previous_room = C::stages_output && n > 0;

  DEVICE void run() {
    int tile = share.work.last_tile;
    if (share.tiles.end > 0) {
      const Queries<C> queries = share.prepare_queries(shared.queries(n, turns.group));
      reach<PREPARED>();
      if constexpr (Shared::MASK) {
        while ((tile = skip(tile)) >= first_tile) tile = attend(queries, tile);
        reach<SCORED>();
      } else {
        tile = skip(tile);
        if (!Shared::CUTS || tile >= first_tile) tile = attend(queries, tile);
        else reach<SCORED>();
      }
    } else {
      reach<PREPARED>(), reach<SCORED>();
    }
    release_previous_room();
    skip(tile);
    if (share.first_query >= 0) Result<C>{p, share, accumulator, softmax}.deliver(shared.queries(n, turns.group));
    reach<DELIVERED>();
  }

 private:
  // Takes the key tiles from `tile` down for as long as this warpgroup sees them, and returns the next. Only a mask
  // can leave it more than one such run.
  DEVICE int attend(const Queries<C>& queries, int tile) {
    Weights weights;
    auto rescale = [&](const float(&decay)[2]) { accumulator.rescale(decay); };

    Scores first;
    KeyNote note = await_keys(streamed, tile);
    start_scores(first, queries, streamed);
    share.fetch_bias(tile, note.patches);
    release_previous_room();
    const auto first_mask = share.tile_mask(tile, note.patches);
    wgmma_wait<0>(), pin(first), shared.key_ring.release(streamed);
    if constexpr (Shared::MASK) {
      weigh<true>(first, queries, note, first_mask, rescale, weights), accumulator.flush_if_due(shared, softmax);
    } else {
      weigh<true>(first, queries, note, first_mask, [](auto) {}, weights), accumulator = {};
    }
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
      start_scores(scores, queries, streamed + 1);
      turns.pass();
      if constexpr (C::late_steps == 0) shared.value_ring.release(streamed);
      const auto mask = share.tile_mask(tile, note.patches);
      if constexpr (VALUES_EARLY) shared.value_ring.await(streamed + 1);
      accumulator.await(), pin(scores);
      if constexpr (!C::hasty) shared.key_ring.release(streamed + 1);
      if constexpr (C::late_steps > 0) shared.value_ring.release(streamed);
      weigh<false>(scores, queries, note, mask, rescale, weights);
      if constexpr (C::hasty) shared.key_ring.release(streamed + 1);
      accumulator.flush_if_due(shared, softmax);
    }

    if constexpr (!Shared::MASK) reach<SCORED>();
    if constexpr (!VALUES_EARLY) shared.value_ring.await(streamed);
    accumulator.start_adding(weights, shared.values(streamed));
    accumulator.await(), shared.value_ring.release(streamed++);
    turn_before(tile);
    return tile;
  }

  DEVICE void start_scores(Scores& scores, const Queries<C>& queries, u32 at) const {
    queries.start_scores(scores, shared.keys(at), shared.preset);
  }

  template <bool FIRST, class Rescale>
  DEVICE void weigh(Scores& scores, const Queries<C>& queries, const KeyNote& note,
                    const typename Share<C>::TileMask& mask, Rescale rescale, Weights& weights) {
    const float factor[2] = {queries.scale[0] * note.scale, queries.scale[1] * note.scale};
    auto rescore = [&] { queries.score_alone(scores, shared.keys(streamed + 1)); };
    auto round = [](const Scores& tile, Weights& words) { RowSoftmax::pack_weights(tile, words); };
    share.template weigh<FIRST, C::hasty && !FIRST>(scores, factor, mask, softmax, rescale, rescore, round, weights);
    share.fetch_bias(note.next, note.next_patches);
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

  template <Moment MOMENT>
  DEVICE void reach() const {
    if constexpr (MOMENT != ROOM_FREE) return;
    if constexpr (MOMENT != SCORED) fence_async_proxy(), __syncwarp();
    shared.query_ring.release(n);
  }

  // By now the copy engine has as a rule read the previous tile's output.
  DEVICE void release_previous_room() {
    if (holds_previous_room) await_stores<true>(), shared.query_ring.release(n - 1);
    holds_previous_room = false;
  }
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
    if (shared.work(n).groups == 0) break;
    Attention<C>{p, shared, turns, n, streamed}.run();
    __syncwarp();  // or ptxas takes the whole loop to be divergent, and uses no uniform registers
  }
  if constexpr (C::stages_output) await_stores<true>();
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

// Unlike a memset, this lets the kernel above start beside it.
extern "C" __global__ void NAMED(attn_clear)(const Zeros zeros) { let_next_grid_start(), zeros.write(); }
