// The shared tile kernel takes odd channel counts in channels_last, and NCHW samples of odd size
// that are small or have few channels. It copies a tile to shared memory in aligned vectors, works
// on single elements there, and copies it back.
//
//   channels of (N,3,161,161) float16: a tile is a window of 5185 pixels
//   channels of (N,999,7,7) float16:   a tile is 333 channels of a sample; 3 make a cluster
//   21 channels in channels_last:      each pixel is a sample, and a tile is 768 of them
#pragma once

#include "cuda/lp_norm/dense_lp_norm.h"

namespace ne::cuda {

// A thread keeps a sum of up to this many elements in registers. That code reads a weight for each
// channel, so a single weight is repeated this many times in shared memory.
constexpr int kLongestShortSum = 16;

struct SharedTileArgs {
  DenseLpNorm norm;
  int32_t tile_samples, tile_channels;  // A tile with several samples has all their channels.
  uint32_t splits;                      // blocks that share the channels
  // A large map with few channels is cut into windows, which are runs of `window` pixels. In shared
  // memory the channels are `pitch` apart, which leaves each as misaligned as it is in the tensor.
  uint32_t windows;
  int32_t window, pitch;
  Divider by_pixels;

  // A sum is shared by `lanes` threads, and a block works on `slots` sums at a time. `order` says
  // what neighbouring threads take, and is chosen to avoid bank conflicts.
  int32_t lanes, slots;
  enum class Order : uint8_t { kSlotsFirst, kEvenSlotsFirst, kLanesFirst } order;
  Divider by_first;  // divides by lanes for kLanesFirst, and otherwise by slots

  // Shared memory holds the tile, the weights, the block's sums as [lanes][sums_pitch], and the
  // cluster's sums as [splits][sums_pitch]. These offsets count floats.
  int32_t weights_at, sums_at, received_at, sums_pitch;
};

using SharedTileLaunch = DenseLpNormLaunch<SharedTileArgs>;

// Returns nullopt unless the shape suits the kernel.
std::optional<SharedTileLaunch> tile_in_shared_memory(const DenseLpNorm& norm, int most_blocks);
Kernel<SharedTileArgs> shared_tile_kernel_for(DType dtype);

}  // namespace ne::cuda
