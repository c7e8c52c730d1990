// The arguments of the lean kernel, which takes the commonest calls: sums, products and extremes of
// inputs of the output's type, whose scales and biases all have one type and the same strides.
#pragma once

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

// The cells of shared memory that a thread needs to write a misaligned output.
template <class F, class S>
constexpr int kAffineCells = F::kUnaligned ? S::kSlabs : 0;

// instances/ lists the formats and schedules that are compiled.
template <class F, class S>
struct AffineVariant {
  static Kernel<AffineArgs<F, S::kCapacity>> kernel();
};

}  // namespace ne::cuda
