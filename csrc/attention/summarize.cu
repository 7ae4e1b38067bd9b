// Reads a mask once, so that the attention kernel can skip what it hides and need not read what it leaves alone.
//
// A block takes one patch, a quad one of its rows, and a thread 32 adjacent entries.
#include "attention/mask.cuh"

constexpr int ENTRIES = MASK_KEYS / 4;
using Entry = Element<Config::mask_type>;

struct alignas(16) Piece {
  static constexpr int SIZE = 16 / sizeof(Entry);
  Entry entries[SIZE];
};

// From each lane's 32 adjacent keys, a bit for each, to the set of the keys whose scores it will hold.
DEVICE u32 deal(u32 adjacent) {
  u32 own = 0;
  UNROLL for (int source = 0; source < 4; ++source) {
    const u32 pairs = __shfl_sync(WHOLE_WARP, adjacent, source, 4) >> 2 * quad_lane() & 0x03030303;
    own |= pairs * 0x01041040 >> 24 << 8 * source;
  }
  return own;
}

extern "C" __global__ void __launch_bounds__(4 * MASK_ROWS)
NAMED(attn_summarize_mask)(const __grid_constant__ Mask mask) {
  const u32 tile = blockIdx.x % mask.tiles(), run = blockIdx.x / mask.tiles() % mask.runs();
  const u32 plane = blockIdx.x / mask.tiles() / mask.runs();
  const int row = run * MASK_ROWS + threadIdx.x / 4, first_key = tile * MASK_KEYS + threadIdx.x % 4 * ENTRIES;
  const int count = row >= mask.rows ? 0 : mask.keys == 1 ? ENTRIES : mask.keys - first_key;
  const char* source = mask.plane(plane / mask.heads, plane % mask.heads).data;
  source += row * mask.row_stride + first_key * mask.key_stride;

  u32 shown = 0;
  bool seen = false, holes = false, biased = false, shallow = false;
  auto note = [&](int i, Entry entry) {
    const float x = entry.value();
    const bool hole = x <= HIDES;
    seen |= x != -infinity(), holes |= hole, biased |= !hole && x != 0, shallow |= !(x <= ABYSS);
    shown |= u32(!hole) << i;
  };
  if (count >= ENTRIES && mask.key_stride == sizeof(Entry) && u64(source) % 16 == 0) {
    UNROLL for (int first = 0; first < ENTRIES; first += Piece::SIZE) {
      const Piece piece = load_global(reinterpret_cast<const Piece*>(source) + first / Piece::SIZE);
      UNROLL for (int i = 0; i < Piece::SIZE; ++i) note(first + i, piece.entries[i]);
    }
  } else {
    UNROLL for (int i = 0; i < ENTRIES; ++i) {
      if (i < count) note(i, load_global(reinterpret_cast<const Entry*>(source + i * mask.key_stride)));
    }
  }

  auto any = [](bool condition, Patch flag) { return __syncthreads_or(condition) ? flag : 0u; };
  u32 patch = any(seen, SEEN) | any(holes, mask.shown ? HOLES : BIASED);
  if constexpr (Config::mask_type != Dtype::boolean) {
    const bool anchored = sum_over<4>(shown != 0) > 0 || row >= mask.rows;
    patch |= any(biased, BIASED) | any(shallow, SHALLOW) | (any(!anchored, ANCHORS) ^ ANCHORS);
  }
  // The last patch of a run is followed by zeros, which fill its word.
  if (threadIdx.x < (tile + 1 < mask.tiles() ? 1 : mask.pitch() - tile)) {
    mask.patches[u64(blockIdx.x / mask.tiles()) * mask.pitch() + tile + threadIdx.x] = threadIdx.x ? 0 : patch;
  }
  if (!(patch & SEEN && patch & HOLES)) return;
  shown = deal(shown);
  if (row < mask.rows) mask.shown[((u64(plane) * mask.tiles() + tile) * mask.rows + row) * 4 + quad_lane()] = shown;
}
