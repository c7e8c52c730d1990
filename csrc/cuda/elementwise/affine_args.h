// The affine kernel takes the commonest calls: sums, products, maxima and minima of inputs that
// have the output's type. A sum's terms may have scales and biases, if those all share one type and
// the same strides.
#pragma once

#include "cuda/elementwise/elementwise.h"

namespace ne::cuda {

template <class F>
struct AffineTermArgs {
  SourceArgs<F> x;
  const char *scale, *bias;  // null for a scale of 1, and for a bias of 0
  ChannelRange channels;
  uint32_t fill_bits;
  float coeff;
};

template <class F, int kCapacity>
struct AffineArgs {
  GridArgs<F> grid;
  SourceArgs<F> out;
  bool out_splits_sectors;
  SourceArgs<F> scale_bias;  // the layout of every scale and bias; a number if there are none
  ActivationOf<float> activation;
  float identity, post_scale;
  int32_t term_count;
  Fold fold;
  AffineTermArgs<F> terms[kCapacity];
};

// A thread needs this many cells of shared memory, which it uses to write a misaligned output.
template <class F, class S>
constexpr int kAffineCells = F::kUnaligned ? S::kSlabs : 0;

// F is a Format, and S is a Schedule from tuning.h. instances/ lists the pairs that are compiled.
template <class F, class S>
struct AffineVariant {
  static Kernel<AffineArgs<F, S::kCapacity>> kernel();
};

}  // namespace ne::cuda
