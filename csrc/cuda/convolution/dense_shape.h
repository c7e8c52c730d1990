// What follows from a dense convolution's tiling: its tiles, its blocks and their shared memory.
#pragma once

#include "cuda/convolution/convolution.h"
#include "cuda/convolution/tuning.h"
#include "plan/geometry.h"

namespace ne::cuda {

struct DenseShape {
  DenseShape(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
             const ConvolutionDevice& device);

  const tuning::convolution::DenseVariant& variant;
  int64_t pixels, filters;  // of a tile, which is a block's, or else a direct team's
  int64_t rows, columns;    // of tiles
  int64_t blocks, warps, shared_bytes, resident_blocks;
  int64_t tiles = 1, steps;  // that a warp makes, and the steps of its loop for all of them
};

}  // namespace ne::cuda
