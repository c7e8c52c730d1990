// What follows from a dense convolution's tiling: its tiles, its blocks and their shared memory.
#pragma once

#include "cuda/convolution/convolution.h"
#include "cuda/tuning.h"
#include "plan/geometry.h"

namespace ne::cuda {

struct DenseShape {
  DenseShape(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
             const ConvolutionDevice& device);

  const tuning::convolution::DenseVariant& variant;
  int64_t chunks;           // of a filter
  int64_t pixels, filters;  // of a tile, which is a block's, or else a direct team's
  int64_t rows, columns;    // of tiles
  int64_t blocks, warps, shared_bytes;
};

}  // namespace ne::cuda
