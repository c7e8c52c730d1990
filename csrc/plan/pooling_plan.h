// What the pooling kernels are to compute, as plain data. Their maps are channels_last.
#pragma once

#include <cstdint>

#include "plan/map.h"

namespace ne {

// Its places are a sample, a row and a column. The channels make aligned vectors of 16 bytes.
using PooledMap = ChannelsLastMap<int64_t, 3>;

// How the window moves along the height or the width, and the two maps' sizes there.
struct WindowAxis {
  int32_t size, stride, padding;
  int32_t x_size, out_size;
};

// Each pixel of `out` is the maximum or the mean of a window of `x`.
struct WindowPoolPlan {
  DType dtype;
  int32_t samples, vectors;
  PooledMap x, out;
  WindowAxis down, across;
  bool is_max, counts_padding;
  // A backward pass reads the gradient in `out`, and writes that of `x`.
  bool is_backward;
  // If not null, a dense map of a byte for each element of `out`: the place of its maximum in the
  // window, row by row. Of equal ones the first wins, and of NaNs the last, as in PyTorch.
  char* winners;
};

constexpr int kLargestWindowWithWinners = 256;

// `out` gets the mean of each channel of each sample, as a dense matrix.
struct MapMeanPlan {
  DType dtype;
  int32_t samples, vectors, pixels;
  ChannelsLastMap<int64_t, 2> x;
  char* out;
  bool gives_sums;         // in place of the means, and in float32
  int32_t missing_pixels;  // of the last sample
};

}  // namespace ne
