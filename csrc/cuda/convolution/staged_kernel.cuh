// A block passes its tile's pixels and filters through a ring of stages in shared memory. The
// blocks of a cluster may share one tile's sum, which lets a small map use all multiprocessors.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/common/cluster_exchange.cuh"
#include "cuda/convolution/windows.cuh"

namespace ne::cuda {

// Writes zeros if the source does not exist. The pipeline primitives need to know that statically,
// and would put a branch around a copy that may not be wanted.
NE_INLINE void start_copy(uint4* to, const char* from, bool exists, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred p, q; setp.eq.u32 p, %2, 0; setp.ne.u32 q, %3, 0;"
      "@q cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
          uint32_t(__cvta_generic_to_shared(to))),
      "l"(from), "r"(uint32_t{exists}), "r"(uint32_t{wanted})
      : "memory");
#endif
}

// Each lane names one of 32 rows of 16 bytes, and gets its share of all of them.
NE_INLINE Fragment read_matrices(const uint4* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(uint32_t(__cvta_generic_to_shared(row)))
               : "memory");
  return f;
}

// Eight rows have their cells in eight orders, so that reading a column meets no bank twice.
NE_INLINE int32_t cell_in_stage(int32_t row, int32_t cell) { return row * 8 + (cell ^ row % 8); }

template <class T, int kTall, int kWide, int kStages, int kWarpsDown, int kWarpsAcross>
NE_INLINE void convolve_in_stages(const DenseArgs& args) {
  using Tile = WarpTile<T, kTall, kWide>;
  constexpr int kWarps = kWarpsDown * kWarpsAcross, kRowsAtOnce = kWarps * kWarp / 8;
  constexpr int kPixels = kWarpsDown * Tile::kPixels, kFilters = kWarpsAcross * Tile::kFilters;
  constexpr int kPixelCopies = kPixels / kRowsAtOnce, kStageCells = (kPixels + kFilters) * 8;
  constexpr int kWarpCells = Tile::kQuads * kWarp;
  // Copies into rows that straddle two lines of shared memory are far slower.
  extern __shared__ __align__(kStageBytes) uint4 stages[];
  if (args.splits > 1) ClusterExchange::open(kWarps * kWarpCells * 16);
  const int32_t index = args.by_splits.divide(blockIdx.x), part = blockIdx.x - index * args.splits;
  const int32_t row = args.by_columns.divide(index), first_pixel = row * kPixels;
  const int32_t first_filter = (index - row * args.columns) * kFilters;
  const int32_t all_stages = (args.filter_bytes + kStageBytes - 1) / kStageBytes;
  const int32_t first_stage = args.by_splits.divide(part * all_stages);
  const int32_t count = args.by_splits.divide((part + 1) * all_stages) - first_stage;

  const int32_t own_row = threadIdx.x / 8,
                own_byte = first_stage * kStageBytes + threadIdx.x % 8 * 16;
  uint4* const own_cell = stages + cell_in_stage(own_row, threadIdx.x % 8);
  const Windows<kPixelCopies> windows(args, first_pixel + own_row, kRowsAtOnce);
  const int32_t own_filter = first_filter + Tile::filter_of(own_row / 8, own_row % 8);
  const auto each_filter = [&](int32_t stage, auto&& body) {
    const int32_t byte = own_byte + stage * kStageBytes;
#pragma unroll
    for (int i = 0; i < kFilters; i += kRowsAtOnce) {
      const int32_t filter = own_filter + Tile::filter_of(i / 8, 0);
      body(i, args.plan.weight + uint32_t(filter * args.filter_bytes + byte),
           (byte < args.filter_bytes) & (filter < args.plan.filters));
    }
  };
  const auto fetch_filters = [&](int32_t stage, int32_t slot) {
    each_filter(stage, [&](int i, const char* address, bool exists) {
      start_copy(own_cell + slot + (kPixels + i) * 8, address, exists, stage < count);
    });
  };
  const auto fetch_pixels = [&](int32_t stage, int32_t slot) {
    const Tap tap(args, own_byte + stage * kStageBytes);
#pragma unroll
    for (int i = 0; i < kPixelCopies; ++i) {
      const Window& window = windows.each[i];
      start_copy(own_cell + slot + i * kRowsAtOnce * 8, window.address(args, tap),
                 window.has(args, tap), stage < count);
    }
  };

  if (!args.plan.weights_are_settled) await_previous_kernel();
#pragma unroll 1
  for (int32_t stage = 0; stage < (row == 0 ? count : min(count, kStages - 1)); ++stage) {
    if (stage < kStages - 1) {
      fetch_filters(stage, stage * kStageCells);
    } else if (threadIdx.x % 4 == 0) {
      each_filter(stage, [](int, const char* address, bool exists) {
        if (exists) prefetch_into_l2(address);
      });
    }
  }
  take_turn();
#pragma unroll
  for (int32_t stage = 0; stage < kStages - 1; ++stage) {
    fetch_pixels(stage, stage * kStageCells);
    __pipeline_commit();
  }

  const int32_t warp = threadIdx.x / kWarp, warp_pixel = warp / kWarpsAcross * Tile::kPixels;
  const int32_t warp_filter = warp % kWarpsAcross * Tile::kFilters, lane = threadIdx.x % kWarp;
  Prologue<T, kPixelCopies> prologue;
  Tile tile;
  int32_t slot = 0, free_slot = (kStages - 1) * kStageCells;
  // The largest tile lacks the registers to load the prologue's factors a stage ahead.
  constexpr bool kLoadsAhead = Tile::kQuads <= 16;
  const auto load_prologue = [&](int32_t stage) {
    prologue.load(args, windows, own_byte + stage * kStageBytes);
  };
  if (kLoadsAhead && args.plan.prologue.exists) load_prologue(0);
#pragma unroll 1
  for (int32_t stage = 0; stage < count; ++stage) {
    if (args.plan.prologue.exists) {  // Each thread changes the cells that it has copied itself.
      if (!kLoadsAhead) load_prologue(stage);
      __pipeline_wait_prior(kStages - 2);
      Fragment x[kPixelCopies];
#pragma unroll
      for (int i = 0; i < kPixelCopies; ++i) x[i] = packet_of(own_cell[slot + i * kRowsAtOnce * 8]);
      prologue.apply(args, x);
#pragma unroll
      for (int i = 0; i < kPixelCopies; ++i) own_cell[slot + i * kRowsAtOnce * 8] = words_of(x[i]);
      if (kLoadsAhead) load_prologue(stage + 1);
    }
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      Fragment x[kTall][2];
      each_element<kTall, 2>([&](int i, int half) {
        const int32_t cell = cell_in_stage(lane % 16, 4 * chunk + 2 * half + lane / 16);
        x[i][half] = read_matrices(stages + slot + (warp_pixel + 16 * i) * 8 + cell);
      });
      tile.multiply(x, [&](int j) {
        const int32_t cell = cell_in_stage(lane % 8, 4 * chunk + lane / 8);
        return read_matrices(stages + slot + (kPixels + warp_filter + 8 * j) * 8 + cell);
      });
      // The arithmetic of the copies fills the time that the MMAs take.
      if (chunk == 0)
        fetch_pixels(stage + kStages - 1, free_slot), fetch_filters(stage + kStages - 1, free_slot);
    }
    __pipeline_commit();
    free_slot = slot;
    slot = slot == (kStages - 1) * kStageCells ? 0 : slot + kStageCells;
  }

  const TilePlace place =
      Tile::place_of(first_pixel + warp_pixel, first_filter + warp_filter, args.pixels);
  // Each block of a cluster finishes an equal share of the warps' tiles.
  const int32_t inbox = args.by_splits.divide(warp) * args.splits, owner = warp - inbox;
  typename Tile::Epilogue epilogue(args.plan.epilogue, args.plan.filters);
  if (owner == part) epilogue.load_residual(place), epilogue.load_parameters(place.channel);
  if (args.splits > 1) {
    float4* const received =
        reinterpret_cast<float4*>(stages + kStages * kStageCells) + inbox * kWarpCells + lane;
    ClusterExchange::wait_until_open();
    tile.hand_over([&](int at, float4 quad) {
      ClusterExchange::send(received + part * kWarpCells + at, quad, owner);
    });
    if (owner != part) return;
    ClusterExchange::wait_for_delivery();
    tile = {};
    tile.add(received, args.splits);
  }
  tile.finish(epilogue, place);
}

}  // namespace ne::cuda
