// A normalisation of one dense, aligned tensor into another, seen as (samples, channels, pixels).
// Where odd sizes leave the usual kernel without vectors, the phased or the staged one takes it.
#pragma once

#include "cuda/common/divider.h"
#include "cuda/kernels.h"

namespace ne::cuda {

// What a block can have, less the cluster's barrier.
constexpr uint32_t most_shared_bytes(bool has_clusters) {
  return (has_clusters ? 99 << 10 : kMaxSharedBytes) - 16;
}

struct DenseNorm {
  const void* x;
  void* out;
  const void* weight;  // of x's type or float; null if it is a number
  DType dtype;
  bool weight_has_x_type;
  int32_t weight_step;  // from channel to channel: 0 or 1
  float weight_number, p, eps;
  int64_t samples;
  int32_t channels, pixels;

  int64_t pixel_bytes() const { return int64_t{channels} * size_of(dtype); }
  int64_t row_bytes() const { return int64_t{pixels} * size_of(dtype); }
  int64_t sample_bytes() const { return pixel_bytes() * pixels; }
};

template <class Args>
struct DenseNormLaunch {
  Args args;
  uint32_t blocks, threads, shared_bytes;
};

// For a plan on the tuned path.
std::optional<DenseNorm> as_dense(const NormalizePlan& plan);

// As few equal parts as keep each within `most`.
inline int32_t equal_share(int64_t size, int64_t most) {
  return ceil_div(size, ceil_div(size, most));
}

}  // namespace ne::cuda
