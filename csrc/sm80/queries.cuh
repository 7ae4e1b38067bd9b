// A warp's queries, made ready to multiply keys: if those are quantized, rotated and rounded with one scale a row,
// unless they were staged so. No other warp needs them, so they go straight from global memory into fragments.
#pragma once
#include "attention/band.cuh"
#include "attention/rotation.cuh"
#include "sm80/operands.cuh"
#include "sm80/storage.cuh"

template <class C>
struct Queries {
  using Shared = Storage<C>;
  using Scores = u32[C::keys / 2];
  static constexpr int STEPS = Shared::QUERY_STEPS;

  Shared& shared;
  uint4 fragments[C::queries_in_registers ? C::bands * STEPS : 1];

  template <class Band>
  DEVICE void prepare(const Rows& q, const Band& band, int b) {
    const Span span = band.work.sequence.queries;
    const int bytes = Shared::STAGED_QUERIES ? C::head_dim : band.p.problem.head_dim * bytes_of(C::query_type);
    u32 words[2][ceil_div(C::head_dim * bytes_of(C::query_type), 64) * 4];
    UNROLL for (int r = 0; r < 2; ++r) {
      const int query = band.query(r);
      const char* row = q.row(band.work.batch, band.work.head, span.start + query);
      load_quad_row(words[r], row, query < span.length ? bytes : 0);
    }
    auto load = [&](int step, u32(&a)[4]) {
      UNROLL for (int i = 0; i < 4; ++i) a[i] = words[i % 2][2 * step + i / 2];
    };
    float scales[2];
    band.find_scales(scales, [&](const float* vector, int channels) {
      auto codes = [&](int r, int block) { return words[r][block]; };
      if constexpr (Shared::STAGED_QUERIES) return codes_times_vector<C::head_dim>(codes, vector, channels);
      else if constexpr (C::quantized_keys) return times_vector<C::query_type, C::head_dim>(load, vector, channels);
      else return float2{};
    });
    if constexpr (C::query_type != C::score_type) {
      const RotatedRows<C::query_type, C::head_dim> rows(load, [](int) { return float4{}; });
      UNROLL for (int r = 0; r < 2; ++r) {
        u32 codes[2 * STEPS];
        scales[r] *= rows.template quantize<C::score_type>(r, max_over<4>(rows.range(r)), codes);
        UNROLL for (int i = 0; i < 2 * STEPS; ++i) words[r][i] = codes[i];
      }
    }
    UNROLL for (int r = 0; C::quantized_keys && r < 2; ++r) band.place.notes().scales[r] = scales[r];
    UNROLL for (int step = 0; step < STEPS; ++step) {
      u32 a[4];
      load(step, a);
      fragment(b, step, thread()) = {a[0], a[1], a[2], a[3]};
    }
  }

  // Integer products are added to ROUNDED_ZERO; see Softmax::ORIGIN.
  DEVICE void multiply(Scores (&scores)[C::bands], typename Shared::Keys& keys) {
    const u32 index = thread();
    const OperandLoader<typename Shared::Keys, false> load(keys, index % 32);
    UNROLL for (int b = 0; b < C::bands; ++b) {
      UNROLL for (u32& score : scores[b]) score = Shared::INTEGER_SCORES ? ROUNDED_ZERO : 0;
    }
    UNROLL for (int step = 0; step < STEPS; ++step) {
      uint4 own[C::bands];
      UNROLL for (int b = 0; b < C::bands; ++b) own[b] = fragment(b, step, index);
      UNROLL for (int key = 0; key < C::keys; key += 16) {
        u32 k[4];
        load(k, key, 32 * step);
        UNROLL for (int i = 0; i < 2 * C::bands; ++i) {
          const uint4 a = own[i / 2];
          u32* sums = scores[i / 2] + key / 2 + i % 2 * 4;
          mma_16x8<C::score_type>(sums, {a.x, a.y, a.z, a.w}, {k[i % 2 * 2], k[i % 2 * 2 + 1]});
        }
      }
    }
  }

 private:
  DEVICE uint4& fragment(int band, int step, u32 index) {
    if constexpr (C::queries_in_registers) return fragments[band * STEPS + step];
    else return (shared.queries + index)[(band * STEPS + step) * Shared::THREADS];
  }
};
