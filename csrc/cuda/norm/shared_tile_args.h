// The arguments of the staged normalisation kernel, which takes odd channel counts in
// channels_last, and small odd samples. It copies a tile to shared memory in aligned vectors, works
// on single elements there, and copies it back.
//
//   channels of (N,3,161,161) float16: a tile is a window of 5185 pixels
//   channels of (N,999,7,7) float16:   a tile is 333 channels of a sample; 3 make a cluster
//   21 channels in channels_last:      each pixel is a sample, and a tile is 768 of them
#pragma once

#include "cuda/norm/dense_norm.h"

namespace ne::cuda {

// Sums up to this long stay in registers, and have a weight in shared memory for each channel.
constexpr int kLongestShortSum = 16;

struct SharedTileArgs {
  DenseNorm norm;
  int32_t tile_samples, tile_channels;  // a tile of several samples has them whole
  uint32_t splits;                      // blocks that share the channels
  // Few channels of a large map are cut into windows of pixels instead. In shared memory the
  // channels are `pitch` apart, which leaves each as misaligned as it is in the tensor.
  uint32_t windows;
  int32_t window, pitch;
  Divider by_pixels;

  // A sum is shared by `lanes` threads, and a block works on `slots` sums at a time. Their order
  // is the one that avoids bank conflicts.
  int32_t lanes, slots;
  enum class Order : uint8_t { kSlotsFirst, kEvenSlotsFirst, kLanesFirst } order;
  Divider by_first;

  // Shared memory has the tile, and then in floats: the weights, [lanes][sums_pitch] sums, and a
  // cluster's [splits][sums_pitch].
  int32_t weights_at, sums_at, received_at, sums_pitch;
};

using SharedTileLaunch = DenseNormLaunch<SharedTileArgs>;

// Gives nothing unless the shape suits the kernel.
std::optional<SharedTileLaunch> tile_in_shared_memory(const DenseNorm& norm, int most_blocks);
Kernel<SharedTileArgs> shared_tile_kernel_for(DType dtype);

}  // namespace ne::cuda
