// What the pooling kernels are to compute, as plain data. Their maps are channels_last.
#pragma once

#include <cstdint>

#include "plan/dtype.h"

namespace ne {

// A pixel's channels lie side by side, in aligned vectors of 16 bytes. The strides are in bytes.
struct PixelOperand {
  char* data;
  int64_t sample, row, column;
  int32_t height, width;
};

// How the window moves along the height or the width.
struct WindowAxis {
  int32_t size, stride, padding;
};

// Each pixel of `out` is the maximum or the mean of a window of `x`.
struct WindowPoolPlan {
  DType dtype;
  int32_t samples, vectors;
  PixelOperand x, out;
  WindowAxis down, across;
  bool is_max, counts_padding;
};

// `out` gets the mean of each channel of each sample, as a dense matrix. The rows of `x` follow one
// another without a gap.
struct MapMeanPlan {
  DType dtype;
  int32_t samples, vectors;
  PixelOperand x;
  char* out;
};

}  // namespace ne
