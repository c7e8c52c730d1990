// The normalisation kernel's arguments.
//
// A block holds a tile in its registers, sums it, and scales it, so the input is read once:
//
//   channels of (N,512,38,38) float32: a tile is 32 slots of 4 pixels, by 8 lanes of 8 channels;
//                                      a cluster of 8 blocks covers the 512 channels
//   the same in channels_last:         a tile is 16 slots of 1 pixel, by 16 lanes of 8 vectors
//
//   channels of (N,512,19,19):         pixels make no vectors, so a tile is 4 groups of 32 slots
//
// Slots run on across the end of a sample, so only the last tile has idle threads.
#pragma once

#include "cuda/common/divider.h"
#include "cuda/norm/norm.h"

namespace ne::cuda {

struct NormalizeDims {
  int32_t rank;
  int64_t count;
  int64_t sizes[kMaxRank];
  int64_t strides[3][kMaxRank];  // of x, out and the weight, in elements
};

struct RegisterTileArgs {
  const void* x;
  void* out;
  const void* weight;  // of x's type or the arithmetic's; null if it is a number
  void* sums;
  double weight_number, p, eps;

  NormalizePass pass;
  bool rows;
  bool spans_warps;  // a sum does, and is shared through memory
  bool weight_has_x_type;
  bool weight_in_vectors;  // which lie one constant step apart
  int32_t lanes_log2, slots_log2, items;
  uint32_t splits;

  // Otherwise, unless strided, summed element r has the weight at r * jumps[0] + (r / row) *
  // jumps[1].
  uint32_t weight_jumps[2];
  Divider by_weight_row;

  NormalizeDims kept, summed;
};

Kernel<RegisterTileArgs> register_tile_kernel_for(DType dtype, const RegisterTiling& tiling);

}  // namespace ne::cuda
