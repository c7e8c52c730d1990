// The register tile kernel's arguments. lp_norm.h defines slots, lanes and items.
//
// These are the tiles for a norm over the channels:
//
//   (N,512,38,38) float32:      32 slots of 4 pixels, by 8 lanes of 8 channels; a cluster of
//                               8 blocks holds the 512 channels
//   the same in channels_last:  16 slots of 1 pixel, by 16 lanes of 8 vectors
//   (N,512,38,38) float16:      a map divides only into 8-byte vectors, so there are 2 groups of
//                               32 slots of 4 pixels
//   (N,64,H,W) channels_last:   in float16 a row is only 8 vectors, so there are 4 groups of
//                               64 slots of 1 pixel, by 4 lanes of 2 vectors
//
// Only 8-byte column vectors and short rows of 16-byte vectors have more than one group. A tile may
// run on into the next sample, so only the last tile has idle slots.
#pragma once

#include "cuda/common/divider.h"
#include "cuda/lp_norm/lp_norm.h"

namespace ne::cuda {

struct LpNormDims {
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
  EpsForm eps_form;

  LpNormPass pass;
  bool rows;
  bool spans_warps;  // Several warps share a sum, and combine it in shared memory.
  bool weight_has_x_type;
  bool weight_in_vectors;  // One load reads an item's weights, and items are evenly spaced.
  int32_t lanes_log2, slots_log2, items;
  uint32_t splits;

  // Without weight_in_vectors, and except on the kStrided path, summed element r has its weight at
  // r * weight_jumps[0] + by_weight_row.divide(r) * weight_jumps[1].
  uint32_t weight_jumps[2];
  Divider by_weight_row;

  LpNormDims kept, summed;
};

Kernel<RegisterTileArgs> register_tile_kernel_for(DType dtype, const RegisterTiling& tiling);

}  // namespace ne::cuda
