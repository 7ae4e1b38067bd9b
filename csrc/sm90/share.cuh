// One warpgroup's share of a query tile: where its rows lie, and what happens to their scores and their output.
#pragma once
#include "attention/output.cuh"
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
  const int first_query = work.groups >> group & 1 ? work.first_query + group * GROUP_ROWS : -GROUP_ROWS;
  const KeyTiles tiles = key_tiles();

  DEVICE int query(int r) const { return first_query + first_row() + 8 * r; }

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
      UNROLL for (int r = 0; r < 2; ++r) scales[r] *= query(r) < span.length ? p.query_scales[row_index(r)] : 0;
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

    DEVICE bool general() const { return !is_whole || (C::mask_is_added && patch & BIASED); }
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
  template <class Rescale>
  DEVICE void weigh(Scores& tile, float (&factor)[2], const TileMask& mask, RowSoftmax& softmax, Rescale rescale,
                    u32 (&weights)[RowSoftmax::WEIGHT_WORDS]) const {
    constexpr bool INTEGERS = C::score_type == Dtype::int8;
    if constexpr (C::softcap) {
      const float removed[2] = {C::quantized_keys ? mean_score(0) : 0, C::quantized_keys ? mean_score(1) : 0};
      p.terms.template cap<INTEGERS, C::quantized_keys>(tile, factor, removed);
    }
    if constexpr (C::alibi) {
      const float slope = work.slope;
      const int distance = query(0) + work.sequence.diagonal - mask.first_key;
      add_alibi<INTEGERS && !C::softcap>(tile, factor, {slope, slope}, distance, 8);
    }
    const bool holes_left = softmax.step(tile, factor, mask, rescale);
    if constexpr (C::dropout) p.dropout.apply(tile, work.index, work.head, query(0), mask.first_key);
    RowSoftmax::pack_weights(tile, weights);
    if (holes_left) RowSoftmax::clear_holes(weights, mask.shown);
  }

  DEVICE void store(Accumulator<C>& accumulator, const RowSoftmax& softmax) const {
    const Span span = work.sequence.queries;
    const int row = query(0);
    char* const destination = p.out.row(work.batch, work.head, span.start + row);
    typename Accumulator<C>::Weights weights = accumulator.finish(shared, softmax);
    if (Shared::CACHE && work.gain != work.gain) weights.all[0] = weights.all[1] = work.gain;
    const bool empty[2] = {weights.all[0] == 0 || row >= span.length, weights.all[1] == 0 || row + 8 >= span.length};
    float gain[2] = {1, 1}, factor[2], mass[2];
    if (__builtin_expect(p.lse || p.terms.sinks, 0)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const float removed = C::quantized_keys && !C::softcap ? mean_score(r) : 0;
        float lse = empty[r] ? -infinity() : softmax.log_sum_exp(r, weights.all[r]) + removed;
        if (p.terms.sinks) gain[r] = add_sink(lse, p.terms.sinks[work.head]);
        const float total = C::unrounded_sums ? sum_over<4>(softmax.unrounded[r]) : weights.all[r];
        if (!p.lse || row + 8 * r >= span.rows || quad_lane() > 0) continue;
        p.lse[row_index(r)] = lse;
        if (!p.remainder) continue;
        float rest = softmax.log_sum_exp(r, total, lse - removed);
        if (p.terms.sinks) add_sink(rest, p.terms.sinks[work.head] - lse);
        p.remainder[row_index(r)] = empty[r] ? 0 : rest;
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      factor[r] = __fdividef(C::dropout ? gain[r] * p.dropout.gain : gain[r], weights.all[r]);
      if constexpr (C::cache_type == Dtype::e4m3) factor[r] = scaled(factor[r], work.gain, work.gain);
      mass[r] = C::dropout ? weights.kept[r] * factor[r] : gain[r];
    }
    scale_rows<C::value_dim>(accumulator.sum, factor);
    if (Shared::FP8_VALUES && tiles.end > 0) {
      await_previous_grid();
      dequantize<C::value_dim>(accumulator.sum, mass, p.values, kv_head_index(), p.problem.value_dim);
    }
    if (__builtin_expect(any_lane(empty[0] | empty[1]), 0)) {
      UNROLL for (int i = 0; i < C::value_dim / 2; ++i) accumulator.sum[i] = empty[row_of(i)] ? 0 : accumulator.sum[i];
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      const int channels = row + 8 * r < span.rows ? p.problem.value_dim : 0;
      store_row<C::dtype, C::value_dim>(destination + 8 * r * p.out.token_stride, accumulator.sum, r, channels);
    }
  }

 private:
  DEVICE KeyTiles key_tiles() const {
    KeyTiles found = work.sequence.key_tiles<C::keys>(first_query, first_query + GROUP_ROWS);
    // Only the softmax's general way suits a negative scale, under which the largest product is the least score.
    if (scale() < 0) found.whole = 0;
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
  DEVICE float& mean_score(int r) const { return shared.mean_scores[group * GROUP_ROWS + first_row() + 8 * r]; }
  DEVICE i64 kv_head_index() const { return i64(work.index) * p.problem.kv_heads + work.kv_head; }

  // In a contiguous (batch, heads, queries) tensor.
  DEVICE i64 row_index(int r) const {
    const i64 head = i64(work.batch) * p.problem.heads + work.head;
    return head * p.problem.queries.total + work.sequence.queries.start + query(r);
  }
};
