// The unaligned NCHW kernel sums over the channels of maps that are not a whole number of vectors.
// Each channel then starts at some offset within an aligned vector, which is its phase. Channels
// that are 8 apart have the same phase, so a thread that takes every eighth one finds the same
// pixels in all of its aligned vectors, and can add them up without shifting any element.
//
// A tile holds a window, which is a run of pixels. A row is one channel's part of the window.
//
//   (N,512,75,75) float16: a block has a window of 245 pixels, in 8 rows of 32 threads; a thread
//                          has 8 channels, and a cluster of 8 blocks all 512
//   (N,2048,7,7) float16:  the window is the whole map, so 40 rows join into one run of 245
//                          vectors, some of which have pixels of two rows
#pragma once

#include "cuda/lp_norm/dense_lp_norm.h"

namespace ne::cuda {

struct UnalignedNchwArgs {
  DenseLpNorm norm;
  int32_t window;  // pixels in a tile
  int32_t rows;    // channels that a block loads when each thread takes one vector
  int32_t items;   // vectors in a thread, `rows` channels apart
  int32_t pitch;   // elements that a row's threads hold, including any outside the window
  bool rows_join;
  uint32_t windows, splits;  // blocks that share a sample's pixels, and a window's channels
  Divider by_pitch, by_rows, by_windows, by_splits;

  // Shared memory holds the threads' SharedBuffers, a sum for each element of each thread's vector,
  // the block's weights, and the cluster's sums as [splits][window]. These offsets count floats.
  int32_t sums_at, weights_at, received_at;
};

using UnalignedNchwLaunch = DenseLpNormLaunch<UnalignedNchwArgs>;

// Each returns nullopt unless the shape suits it.
std::optional<UnalignedNchwLaunch> tile_joined_rows(const DenseLpNorm& norm, int most_blocks);
std::optional<UnalignedNchwLaunch> tile_windows(const DenseLpNorm& norm, int most_blocks);
Kernel<UnalignedNchwArgs> unaligned_nchw_kernel_for(DType dtype);

}  // namespace ne::cuda
