// A DenseLpNorm normalises one dense, aligned tensor into another, seen as (samples, channels,
// pixels). In channels_last, each pixel counts as a sample. The unaligned NCHW and shared tile
// kernels take these where odd sizes deny the register tile kernel its full vectors.
#pragma once

#include "cuda/common/divider.h"
#include "cuda/lp_norm/lp_norm.h"

namespace ne::cuda {

// A block can have this much shared memory, after 16 bytes for the cluster exchange's barrier.
// Every GPU with clusters allows 99 KB.
constexpr uint32_t kMaxClusterSharedBytes = (99 << 10) - 16;
constexpr uint32_t most_shared_bytes(int most_blocks) {
  return most_blocks > 1 ? kMaxClusterSharedBytes : kMaxSharedBytes - 16;
}

struct DenseLpNorm {
  const void* x;
  void* out;
  const void* weight;  // of x's type or float; null if it is a number
  DType dtype;
  bool weight_has_x_type;
  EpsForm eps_form;
  int32_t weight_step;  // 1 if each channel has its own weight, else 0
  float weight_number, p, eps;
  int64_t samples;
  int32_t channels, pixels;

  int64_t pixel_bytes() const { return int64_t{channels} * size_of(dtype); }
  int64_t row_bytes() const { return int64_t{pixels} * size_of(dtype); }
  int64_t sample_bytes() const { return pixel_bytes() * pixels; }
};

template <class Args>
struct DenseLpNormLaunch {
  Args args;
  LaunchShape shape;
};

// Cuts `size` into the fewest equal parts of at most `most`, and returns the size of a part.
inline int32_t equal_share(int64_t size, int64_t most) {
  return ceil_div(size, ceil_div(size, most));
}

}  // namespace ne::cuda
