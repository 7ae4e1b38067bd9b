// A warpgroup's 64 queries, made ready to multiply keys: if those are quantized, rotated and rounded with one scale a
// row, unless they were staged so.
#pragma once
#include "attention/rotation.cuh"
#include "sm90/storage.cuh"

template <class C>
struct Queries {
  using Shared = Storage<C>;
  static constexpr int STEPS = Shared::QUERY_STEPS;
  static constexpr bool PRESET = Shared::INTEGER_SCORES;

  typename Shared::Queries& tile;
  u32 fragments[STEPS][4];  // if C::queries_in_registers; otherwise the operand stays in `tile`
  float scale[2];           // of each row's products

  DEVICE Queries(typename Shared::Queries& tile, const float (&given_scale)[2], int group) : tile(tile) {
    scale[0] = given_scale[0], scale[1] = given_scale[1];
    const Fragments load{tile};
    if constexpr (C::query_type != C::score_type) {
      const RotatedRows<C::query_type, C::head_dim> rows(load, [](int) { return float4{}; });
      const u32 row = first_row(), t = quad_lane();
      UNROLL for (int r = 0; r < 2; ++r) {
        u32 words[2 * STEPS];
        scale[r] *= rows.template quantize<C::score_type>(r, max_over<4>(rows.range(r)), words);
        UNROLL for (int b = 0; b < 2 * STEPS; ++b) {
          if constexpr (C::queries_in_registers) fragments[b / 2][b % 2 * 2 + r] = words[b];
          else reinterpret_cast<u32*>(tile.piece(row + 8 * r, b))[t] = words[b];
        }
      }
      if constexpr (!C::queries_in_registers) fence_async_proxy(), sync_group<C::groups>(group);
    } else if constexpr (C::queries_in_registers) {
      UNROLL for (int step = 0; step < STEPS; ++step) load(step, fragments[step]);
    }
  }

  // One more product first sets integer scores to ROUNDED_ZERO; see Softmax::ORIGIN.
  DEVICE void start_scores(u32 (&scores)[C::keys / 2], const typename Shared::Keys& keys, const Preset& preset) const {
    wgmma_fence();
    if constexpr (PRESET) Wgmma<C::keys>::template run<Dtype::e5m2>(scores, preset.operand(), preset.operand(), false);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      Wgmma<C::keys>::template run<C::score_type>(scores, operand(step), keys.columns(step), PRESET || step > 0);
    }
    wgmma_commit();
  }

  // The same for one warp, which may need its products again when the rest of its warpgroup has gone on.
  DEVICE void score_alone(u32 (&scores)[C::keys / 2], typename Shared::Keys& keys) const {
    const Fragments load{tile};
    const u32 row = load.index / 16 % 2 * 8 + load.index % 8, piece = load.index / 8 % 2;
    UNROLL for (u32& score : scores) score = PRESET ? ROUNDED_ZERO : 0;
#pragma unroll (C::queries_in_registers ? STEPS : 1)
    for (int step = 0; step < STEPS; ++step) {
      u32 a[4], b[4];
      if constexpr (C::queries_in_registers) memcpy(a, fragments[step], sizeof(a));
      else load(step, a);
      const u32 first = shared_address(keys.piece(row, 2 * step + piece));
      UNROLL for (int key = 0; key < C::keys; key += 16) {
        load_matrices(b, first + key * keys.SPAN);
        mma_16x8<C::score_type>(scores + key / 2, a, {b[0], b[1]});
        mma_16x8<C::score_type>(scores + key / 2 + 4, a, {b[2], b[3]});
      }
    }
  }

  // A thread's two rows times an fp32 vector. The constructor may overwrite the tile, so this comes first.
  static DEVICE float2 times(typename Shared::Queries& tile, const float* vector, int channels) {
    if constexpr (Shared::STAGED_QUERIES) {
      const u32 row = first_row(), t = quad_lane();
      auto codes = [&](int r, int b) { return reinterpret_cast<const u32*>(tile.piece(row + 8 * r, b))[t]; };
      return codes_times_vector<C::head_dim>(codes, vector, channels);
    } else {
      return times_vector<C::query_type, C::head_dim>(Fragments{tile}, vector, channels);
    }
  }

 private:
  // Loads bytes 32b onward of the warp's rows, as an A fragment.
  struct Fragments {
    typename Shared::Queries& tile;
    const u32 index = thread() % GROUP_THREADS;

    DEVICE void operator()(int b, u32 (&a)[4]) const {
      load_matrices(a, shared_address(tile.piece(index / 32 * 16 + index % 16, 2 * b + index / 16 % 2)));
    }
  };

  DEVICE auto operand(int step) const {
    if constexpr (C::queries_in_registers) return fragments[step];
    else return tile.columns(step);
  }
};
