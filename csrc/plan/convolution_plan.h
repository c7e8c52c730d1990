// What the convolution kernels are to compute, as plain data:
//
//   out = second(first(convolution(prologue(x)) * scale + bias) + residual)
//
// A linear layer is a 1x1 convolution of a map that is one pixel wide. Strides are in bytes.
#pragma once

#include <cstdint>

#include "math/activation.h"
#include "plan/dtype.h"

namespace ne {

// The padding is that before the first pixel. That behind the last follows from `out_size`.
struct ConvolutionAxis {
  int32_t size, stride, dilation, padding;
  int32_t x_size, out_size, x_stride;

  // For a transposed convolution, the axis of a plain one with a stride of 1. Each of its results
  // stands for `stride` neighbours, of which the first lies `padding % stride` before the map.
  ConvolutionAxis of_phases() const {
    const int32_t taps = (size + stride - 1) / stride, skipped = padding / stride;
    const int32_t results = (out_size - 1 + padding) / stride - skipped + 1;
    return {taps, 1, 1, taps - 1 - skipped, x_size, results, x_stride};
  }
};

// A channels_last map whose pixels are evenly spaced, as in a slice of a concatenation's buffer.
struct PixelList {
  char* data;
  int32_t pitch;
};

// The scale, the bias and the residual may be null. Maps have whole, aligned vectors of 16 bytes.
struct EpiloguePlan {
  const float *scale, *bias;
  PixelList residual, out;
  ActivationOf<float> first, second;
};

// For a 1x1 convolution without padding, x may become x * gate, or else relu(x * scale + bias).
struct ProloguePlan {
  const char* gate;  // a dense matrix of samples and channels, in x's type
  const float *scale, *bias;
  bool exists;
};

struct ConvolutionPlan {
  DType dtype;
  int32_t samples, channels, filters;
  ConvolutionAxis down, across;
  // All of its elements lie within 2^31 bytes.
  const char* x;
  int32_t sample_stride, channel_stride;
  // It is dense, with each filter's channels last. A depthwise filter has one channel.
  const char* weight;
  bool is_depthwise;
  // These are for depthwise ones alone. A transposed one takes a result's gradient to the input's.
  bool has_float32_weight, is_transposed;
  // The previous kernel in the stream has written neither the weight, nor the scale, nor the bias.
  bool weights_are_settled;
  ProloguePlan prologue;
  EpiloguePlan epilogue;

  int64_t pixels() const { return int64_t{samples} * down.out_size * across.out_size; }
  int64_t filter_bytes() const {
    return int64_t{down.size} * across.size * (is_depthwise ? 1 : channels) * size_of(dtype);
  }
};

constexpr int kMostSqueezedChannels = 8192;  // Their means lie in shared memory.

// The first layer of a squeeze-and-excite block: a linear layer on the means of a map, of which a
// depthwise convolution has left the partial sums.
struct SqueezePlan {
  DType dtype;
  int32_t samples, parts, channels, filters;
  float share;        // of one pixel
  const float* sums;  // [samples, parts, channels]
  const char* weight;
  bool weights_are_settled;
  EpiloguePlan epilogue;
};

}  // namespace ne
