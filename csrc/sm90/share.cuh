// One warpgroup's share of a query tile: where its rows lie, and what happens to their queries and their scores.
#pragma once
#include "ptx/grid.cuh"
#include "sm90/accumulator.cuh"
#include "sm90/queries.cuh"

template <class C>
struct Share {
  using Shared = Storage<C>;
  using RowSoftmax = typename Accumulator<C>::RowSoftmax;
  using Scores = u32[RowSoftmax::SCORES];

  const ForwardParams& p;
  Shared& shared;
  const Work& work;
  const int group;
  // Negative if this warpgroup has no share.
  const int first_query = work.occupies<C::groups>(group) ? work.first_query + group * GROUP_ROWS : -GROUP_ROWS;
  const KeyTiles tiles = key_tiles();

  DEVICE int query(int r) const { return first_query + first_row() + 8 * r; }

  DEVICE float& mean_score(int r) const { return shared.mean_scores[group * GROUP_ROWS + first_row() + 8 * r]; }
  DEVICE i64 kv_head_index() const { return i64(work.index) * p.problem.kv_heads + work.kv_head; }

  // In a contiguous (batch, heads, queries) tensor.
  DEVICE i64 row_index(int r) const {
    const i64 head = i64(work.batch) * p.problem.heads + work.head;
    return head * p.problem.queries.total + work.sequence.queries.start + query(r);
  }

  DEVICE bool sees(int tile, u32 patches) const {
    return tile >= tiles.begin && tile < tiles.end && (!Shared::MASK || patches >> 8 * group & SEEN);
  }

  DEVICE Queries<C> prepare_queries(typename Shared::Queries& tile) const {
    const Span span = work.sequence.queries;
    // Rows vote on how to round, so those outside the sequence must not depend on what lies there.
    if (span.length < first_query + GROUP_ROWS && span.start + span.length < p.problem.queries.total) {
      tile.template clear_from<C::groups>(span.length - first_query, group);
    }
    float scales[2] = {scale(), scale()};
    if constexpr (Queries<C>::STAGED) {
      constexpr float OF_ZEROS = SMALLEST_RANGE / INT8_LIMIT;  // such a row then votes as it would unstaged
      UNROLL for (int r = 0; r < 2; ++r) scales[r] *= query(r) < span.length ? p.query_scales[row_index(r)] : OF_ZEROS;
    }
    // Removing K's mean takes the same amount from all of a row's scores, which a plain softmax does not notice.
    if (C::quantized_keys && (C::softcap || p.lse || p.terms.sinks)) {
      await_previous_grid();
      const int channels = p.problem.head_dim;
      const float2 products = Queries<C>::times(tile, p.keys.mean + kv_head_index() * channels, channels);
      if (quad_lane() == 0) mean_score(0) = products.x * scales[0], mean_score(1) = products.y * scales[1];
      __syncwarp();
    }
    return {tile, scales, group};
  }

  // What hides or biases the scores of one key tile, as Softmax::step takes it.
  struct TileMask {
    const Share& share;
    int first_key;
    bool is_whole;
    u32 patch;
    u32 shown[2];
    bool is_trimmed = false;

    // Spares a tile on an edge the general step, by giving the keys outside each row's range a product of -inf.
    DEVICE void trim(Scores& tile, const float (&factor)[2]) {
      if (is_whole || any_lane(!(fminf(factor[0], factor[1]) > 0))) return;
      auto visible = [&](int r) { return visible_keys(share.work.sequence, share.query(r), first_key); };
      hide<MINUS_INFINITY>(tile, {visible(0), visible(1)});
      is_trimmed = true;
    }

    DEVICE bool general() const { return !(is_whole | is_trimmed) || (C::mask_is_added && patch & BIASED); }
    DEVICE bool has_holes() const { return patch & HOLES; }

    DEVICE void apply(Scores& scores) const {
      const int query = share.query(0);
      if constexpr (C::mask_is_added) {
        if (patch & (HOLES | BIASED)) share.add_mask(scores, first_key, patch & BIASED);
        if (is_whole) return;
      }
      u32 visible[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        visible[r] = visible_keys(share.work.sequence, query + 8 * r, first_key);
        if (!C::mask_is_added && has_holes()) visible[r] &= shown[r];
      }
      hide<MINUS_INFINITY>(scores, visible);
    }
  };

  DEVICE TileMask tile_mask(int tile, const KeyNote& note) const {
    TileMask mask{*this, tile * C::keys, tiles.is_whole(tile), Shared::MASK ? note.patches >> 8 * group : 0, {}};
    if (mask.has_holes()) {
      auto shown = [&](int query) { return p.mask.template shown_keys<C::keys>(work.mask, query, mask.first_key); };
      mask.shown[0] = shown(C::key_mask ? 0 : query(0)), mask.shown[1] = C::key_mask ? mask.shown[0] : shown(query(1));
    }
    return mask;
  }

  // A biased tile is sure to need the mask's entries.
  DEVICE void fetch_bias(int tile, u32 patches) const {
    if constexpr (C::mask_copy_bytes > 0) {
      if (sees(tile, patches) && patches >> 8 * group & BIASED) fetch_mask(tile * C::keys);
    }
  }

  // From a tile of products, each of which stands for a score once multiplied by its row's factor, to their weights.
  // Any but the FIRST tile of a run may need rescore() to bring the products back.
  template <bool FIRST, class Rescale, class Rescore>
  DEVICE void weigh(Scores& tile, const float (&given_factor)[2], TileMask mask, RowSoftmax& softmax, Rescale rescale,
                    Rescore rescore, u32 (&weights)[RowSoftmax::WEIGHT_WORDS]) const {
    float factor[2];
    auto add_terms = [&] {
      constexpr bool INTEGERS = C::score_type == Dtype::int8;
      factor[0] = given_factor[0], factor[1] = given_factor[1];
      if constexpr (C::softcap) {
        const float removed[2] = {C::quantized_keys ? mean_score(0) : 0, C::quantized_keys ? mean_score(1) : 0};
        p.terms.template cap<INTEGERS, C::quantized_keys>(tile, factor, removed);
      }
      if constexpr (C::alibi) {
        const float slope = work.slope;
        const int distance = query(0) + work.sequence.diagonal - mask.first_key;
        add_alibi<INTEGERS && !C::softcap>(tile, factor, {slope, slope}, distance, 8);
      }
    };
    add_terms();
    if constexpr (FIRST) mask.trim(tile, factor);
    bool holes_left = false;
    if constexpr (FIRST || !C::hasty) holes_left = softmax.step(tile, factor, mask, rescale);
    else softmax.hasty_step(tile, factor, mask, rescale, [&] { rescore(), add_terms(); });
    if constexpr (C::dropout) p.dropout.apply(tile, work.index, work.head, query(0), mask.first_key);
    RowSoftmax::pack_weights(tile, weights);
    if (holes_left) RowSoftmax::clear_holes(weights, mask.shown);
  }

 private:
  DEVICE KeyTiles key_tiles() const {
    KeyTiles found = work.sequence.key_tiles<C::keys>(first_query, first_query + GROUP_ROWS);
    // Only the softmax's general way suits a negative scale, under which the largest product is the least score.
    if (scale() < 0) found.whole = 0;
    if (Shared::CUTS) found.begin = max(found.begin, work.first_tile);
    return found;
  }

  DEVICE auto& mask_rows() const {
    using Rows = MaskRows<C::mask_type, Shared::MASK_WARP_ROWS, C::keys, C::mask_copy_bytes>;
    return *reinterpret_cast<Rows*>(shared.mask_rows[thread() / 32 - 4]);
  }

  DEVICE void fetch_mask(int first_key) const {
    mask_rows().start_loading(p.mask, work.mask, first_query + thread() % GROUP_THREADS / 32 * 16, first_key);
  }

  DEVICE void add_mask(Scores& scores, int first_key, bool fetched) const {
    if constexpr (C::mask_copy_bytes > 0) {
      if (!fetched) fetch_mask(first_key);
      mask_rows().add(scores);
    } else {
      p.mask.template add<C::mask_type>(work.mask, scores, query(0), first_key);
    }
  }

  DEVICE float scale() const { return Shared::DESCALES ? work.scale : p.problem.scale; }
};
