// A warpgroup's 64 queries, made ready to multiply keys: for INT8 scores, rotated and rounded with one scale a row.
#pragma once
#include "attention/rotation.cuh"
#include "sm90/storage.cuh"

// The first of a thread's two rows among those of its warpgroup.
DEVICE int first_row() {
  const u32 index = thread();
  return index % GROUP_THREADS / 32 * 16 + index % 32 / 4;
}

template <class C>
struct Queries {
  using Shared = Storage<C>;
  static constexpr int STEPS = C::head_dim * bytes_of(C::score_type) / 32;

  typename Shared::Queries& tile;
  u32 fragments[STEPS][4];  // if C::queries_in_registers; otherwise the operand stays in `tile`
  float scale[2];           // of each row's products

  DEVICE Queries(const ForwardParams& p, typename Shared::Queries& tile, int group) : tile(tile) {
    scale[0] = scale[1] = p.problem.scale;
    const Fragments load{tile};
    if constexpr (Shared::INT8_SCORES) {
      const RotatedRows<C::dtype, C::head_dim> rows(load, [](int) { return float4{}; });
      const u32 row = first_row(), t = quad_lane();
      UNROLL for (int r = 0; r < 2; ++r) {
        u32 words[2 * STEPS];
        scale[r] *= rows.quantize(r, max_over<4>(rows.range(r)), words);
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

  DEVICE void start_scores(u32 (&scores)[KEY_BLOCK / 2], const typename Shared::Keys& keys) const {
    wgmma_fence();
    UNROLL for (int step = 0; step < STEPS; ++step) {
      Wgmma<KEY_BLOCK>::run<C::score_type>(scores, operand(step), keys.columns(step), step > 0);
    }
    wgmma_commit();
  }

  // A thread's two rows times an fp32 vector. The constructor may overwrite the tile, so this comes first.
  static DEVICE float2 times(typename Shared::Queries& tile, const float* vector) {
    const Fragments load{tile};
    const float2* mine = reinterpret_cast<const float2*>(vector) + quad_lane();
    float sum[2] = {0, 0};
    UNROLL for (int b = 0; b < C::head_dim / 16; ++b) {
      u32 a[4];
      load(b, a);
      UNROLL for (int i = 0; i < 4; ++i) {
        const float2 x = unpack<C::dtype>(a[i]);
        const float2 y = mine[8 * b + i / 2 * 4];
        sum[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, sum[i % 2]));
      }
    }
    return {quad_sum(sum[0]), quad_sum(sum[1])};
  }

 private:
  // Loads channels 16b onward of the warp's rows, as an A fragment.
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
