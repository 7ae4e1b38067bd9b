// A warp's band of 16 queries: where its rows lie, and what happens to their scores.
#pragma once
#include "attention/softmax.cuh"
#include "attention/work.cuh"

template <class C>
DEVICE float scale_of(const CallParams& p, const Work& work) {
  return Features<C>::DESCALES ? work.scale : p.problem.scale;
}

// The key tiles that some of a tile's queries see. `first_query` is negative if there are no such queries.
template <class C>
DEVICE KeyTiles key_tiles_of(const CallParams& p, const Work& work, int first_query, int count) {
  KeyTiles found = work.sequence.key_tiles<C::keys>(first_query, first_query + count);
  // Only the softmax's general way suits a negative scale, under which the largest product is the least score.
  if (scale_of<C>(p, work) < 0) found.whole = 0;
  if (Features<C>::CUTS) found.begin = max(found.begin, work.first_tile);
  return found;
}

// A kernel family's `Place` says where the band lies among the ROWS queries that take their key tiles together:
// first_row() is the band's, own_row() is the thread's first, and mean_score(r) and mask_room() are in shared memory.
template <class C, int ROWS, class Place>
struct Band {
  static constexpr bool MASK = Features<C>::MASK;
  using Scores = u32[C::keys / 2];

  const CallParams& p;
  const Work& work;
  const Place place;
  const int group, first_query;  // of those ROWS
  const KeyTiles tiles = key_tiles_of<C>(p, work, first_query, ROWS);

  DEVICE int query(int r) const { return first_query + place.own_row() + 8 * r; }
  DEVICE i64 kv_head_index() const { return i64(work.index) * p.problem.kv_heads + work.kv_head; }

  // In a contiguous (batch, heads, queries) tensor.
  DEVICE i64 row_index(int r) const {
    const i64 head = i64(work.batch) * p.problem.heads + work.head;
    return head * p.problem.queries.total + work.sequence.queries.start + query(r);
  }

  DEVICE bool sees(int tile, u32 patches) const {
    return tile >= tiles.begin && tile < tiles.end && (!MASK || patches >> 8 * group & SEEN);
  }

  // The scale of each row's products, as far as it is known before Q is rounded. times(vector, channels) multiplies
  // the thread's two rows of Q by a vector.
  template <class Times>
  DEVICE void find_scales(float (&scales)[2], Times times) const {
    scales[0] = scales[1] = scale_of<C>(p, work);
    if constexpr (Features<C>::STAGED_QUERIES) {
      constexpr float OF_ZEROS = SMALLEST_RANGE / INT8_LIMIT;  // such a row then votes as it would unstaged
      const int length = work.sequence.queries.length;
      UNROLL for (int r = 0; r < 2; ++r) scales[r] *= query(r) < length ? p.query_scales[row_index(r)] : OF_ZEROS;
    }
    // Removing K's mean takes the same amount from all of a row's scores, which a plain softmax does not notice.
    if (C::quantized_keys && (C::softcap || p.lse || p.terms.sinks)) {
      await_previous_grid();
      const int channels = p.problem.head_dim;
      const float2 products = times(p.keys.mean + kv_head_index() * channels, channels);
      if (quad_lane() == 0) place.mean_score(0) = products.x * scales[0], place.mean_score(1) = products.y * scales[1];
      __syncwarp();
    }
  }

  // What hides or biases the scores of one key tile, as Softmax::step takes it.
  struct TileMask {
    const Band& band;
    int first_key;
    bool is_whole;
    u32 patch;
    u32 shown[2];
    bool is_trimmed = false;

    // Spares a tile on an edge the general step, by giving the keys outside each row's range a product of -inf.
    DEVICE void trim(Scores& tile, const float (&factor)[2]) {
      if (is_whole || any_lane(!(fminf(factor[0], factor[1]) > 0))) return;
      auto visible = [&](int r) { return visible_keys(band.work.sequence, band.query(r), first_key); };
      hide<MINUS_INFINITY>(tile, {visible(0), visible(1)});
      is_trimmed = true;
    }

    DEVICE bool general() const { return !(is_whole | is_trimmed) || (C::mask_is_added && patch & BIASED); }
    DEVICE bool has_holes() const { return patch & HOLES; }

    DEVICE void apply(Scores& scores) const {
      const int query = band.query(0);
      if constexpr (C::mask_is_added) {
        if (patch & (HOLES | BIASED)) band.add_mask(scores, first_key, patch & BIASED);
        if (is_whole) return;
      }
      u32 visible[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        visible[r] = visible_keys(band.work.sequence, query + 8 * r, first_key);
        if (!C::mask_is_added && has_holes()) visible[r] &= shown[r];
      }
      hide<MINUS_INFINITY>(scores, visible);
    }
  };

  DEVICE TileMask tile_mask(int tile, u32 patches) const {
    TileMask mask{*this, tile * C::keys, tiles.is_whole(tile), MASK ? patches >> 8 * group : 0, {}};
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
  // The FIRST tile of a run is trimmed, and a HASTY step may need rescore() to bring the products back. round(tile,
  // weights) makes the operand of them. Were that left to the caller, ptxas would spill Hopper's FP8 sums.
  template <bool FIRST, bool HASTY, class RowSoftmax, class Rescale, class Rescore, class Round, class Weights>
  DEVICE void weigh(Scores& tile, const float (&given_factor)[2], TileMask mask, RowSoftmax& softmax, Rescale rescale,
                    Rescore rescore, Round round, Weights& weights) const {
    float factor[2];
    auto add_terms = [&] {
      constexpr bool INTEGERS = C::score_type == Dtype::int8;
      factor[0] = given_factor[0], factor[1] = given_factor[1];
      if constexpr (C::softcap) {
        auto removed = [&](int r) { return C::quantized_keys ? place.mean_score(r) : 0; };
        p.terms.template cap<INTEGERS, C::quantized_keys>(tile, factor, {removed(0), removed(1)});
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
    if constexpr (!HASTY) holes_left = softmax.step(tile, factor, mask, rescale);
    else softmax.hasty_step(tile, factor, mask, rescale, [&] { rescore(), add_terms(); });
    if constexpr (C::dropout) p.dropout.apply(tile, work.index, work.head, query(0), mask.first_key);
    round(tile, weights);
    if constexpr (RowSoftmax::LEAVES_HOLES) {
      if (holes_left) RowSoftmax::clear_holes(weights, mask.shown);
    }
  }

 private:
  DEVICE auto& mask_rows() const {
    using Rows = MaskRows<C::mask_type, Features<C>::MASK_BAND_ROWS, C::keys, C::mask_copy_bytes>;
    return *reinterpret_cast<Rows*>(place.mask_room());
  }

  DEVICE void fetch_mask(int first_key) const {
    mask_rows().start_loading(p.mask, work.mask, first_query + place.first_row(), first_key);
  }

  DEVICE void add_mask(Scores& scores, int first_key, bool fetched) const {
    if constexpr (C::mask_copy_bytes > 0) {
      if (!fetched) fetch_mask(first_key);
      mask_rows().add(scores);
    } else {
      p.mask.template add<C::mask_type>(work.mask, scores, query(0), first_key);
    }
  }
};
