// The backward kernels' arguments.
//
// The elements are seen as [outer, along, inner], where `along` is the dimension that most
// gradients are summed over. A thread has one stripe of it, and sums as it walks:
//
//   bias of (N,C,H,W) in channels_last, [1, NHW, C]: stripe 5 of 100 has pixels 5, 105, 205...
//   of 8 channels, and leaves 8 partial sums
//   the same in NCHW, [NC, HW, 1]: a stripe has every 32nd vector of a map, and a warp leaves one
#pragma once

#include "cuda/elementwise_args.h"
#include "cuda/kernels.h"

namespace ne::cuda {

template <class F>
struct SinkArgs {
  SourceArgs<F> target;  // its data is null if the gradient is not wanted
  int32_t slot;          // among the partial sums, or -1 if it is written element by element
};

template <class F>
struct WalkArgs {
  GridArgs<F> grid;
  SourceArgs<F> grad;
  typename F::Real* partial_sums;  // [slots][partials]
  uint32_t threads, partials;
  int32_t slots;
  int32_t lanes;  // threads that add up their sums, if vectors lie along the stripes; else 0
  uint32_t inner, along, stripes;  // the first two count vectors
  Divider by_inner, by_stripes;
};

template <class F>
struct TermGradientArgs {
  TermArgs<F> term;
  SinkArgs<F> x, scale, bias, weight;
};

template <class F>
struct ElementwiseGradientArgs {
  WalkArgs<F> walk;
  SourceArgs<F> relu_result;
  ActivationOf<typename F::Real> activation;
  typename F::Real post_scale;
  int32_t term_count;
  Fold fold;
  TermGradientArgs<F> terms[kMaxTermsPerLaunch];
};

template <class F>
struct NormalizeGradientArgs {
  WalkArgs<F> walk;
  SourceArgs<F> x, weight, inverse, pull;
  SinkArgs<F> power_sum, dot, dx, dweight;
  typename F::Real p;
};

// Instantiated in gradient_*.cu.
template <class F>
struct GradientLauncher {
  static cudaError_t launch(const ElementwiseGradientPlan&, const Walk&, void*, cudaStream_t);
  static cudaError_t launch(const NormalizeGradientPlan&, const Walk&, void*, cudaStream_t);
};

}  // namespace ne::cuda
