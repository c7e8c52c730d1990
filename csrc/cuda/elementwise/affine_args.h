// The arguments of the lean kernel, which takes the commonest calls: sums, products and extremes of
// inputs of the output's type, whose scales and biases all have one type and the same strides.
#pragma once

#include <optional>

#include "cuda/elementwise/elementwise.h"

namespace ne::cuda {

template <class F>
struct AffineTermArgs {
  SourceArgs<F> x;
  const char *scale, *bias;  // null for 1 and for 0
  ChannelRange channels;
  uint32_t fill_bits;
  float coeff;
};

template <class F, int kCapacity>
struct AffineArgs {
  GridArgs<F> grid;
  SourceArgs<F> out;
  bool out_splits_sectors;
  SourceArgs<F> scale_bias;  // any one of the scales and biases; a number if there are none
  ActivationOf<float> activation;
  float identity, post_scale;
  int32_t term_count;
  Fold fold;
  AffineTermArgs<F> terms[kCapacity];
};

// Launches nothing, and gives nothing, unless the plan suits the kernel. Instantiated in lean_*.cu.
template <class F>
std::optional<cudaError_t> launch_affine(const ElementwisePlan& plan, cudaStream_t stream);

}  // namespace ne::cuda
