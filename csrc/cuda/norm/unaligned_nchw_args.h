// The arguments of the phased normalisation kernel, which takes the channels of NCHW maps that are
// no whole number of vectors. Each channel then starts at another place in its first vector, its
// phase. But channels that are 8 apart have the same phase, so a thread that takes every eighth one
// finds the same pixels in all of its aligned vectors, and sums them without looking at elements.
//
//   (N,512,75,75) float16: a block has a window of 245 pixels, in 8 rows of 32 threads; a thread
//                          has 8 channels, and a cluster of 8 blocks all 512
//   (N,2048,7,7) float16:  the window is the whole map, so 40 rows join into one run of 245
//                          vectors, some of which have pixels of two rows
#pragma once

#include "cuda/norm/dense_norm.h"

namespace ne::cuda {

struct UnalignedNchwArgs {
  DenseNorm norm;
  int32_t window;  // pixels in a tile
  int32_t rows;    // channels that the threads of a block cover with one vector each
  int32_t items;   // vectors in a thread, `rows` channels apart
  int32_t pitch;   // a row's threads hold this many elements
  bool rows_join;
  uint32_t windows, splits;  // blocks that share a sample's pixels, and a window's channels
  Divider by_pitch, by_rows, by_windows, by_splits;

  // Shared memory has the shelves, and then in floats: a sum for each element of a thread's vector,
  // the block's weights, and a cluster's [splits][window] sums.
  int32_t sums_at, weights_at, received_at;
};

using UnalignedNchwLaunch = DenseNormLaunch<UnalignedNchwArgs>;

// Each gives nothing unless the shape suits it.
std::optional<UnalignedNchwLaunch> tile_joined_rows(const DenseNorm& norm, int most_blocks);
std::optional<UnalignedNchwLaunch> tile_windows(const DenseNorm& norm, int most_blocks);
Kernel<UnalignedNchwArgs> unaligned_nchw_kernel_for(DType dtype);

}  // namespace ne::cuda
