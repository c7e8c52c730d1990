// The backward kernels' arguments.
//
// The elements are seen as [outer, along, inner], where `along` is the dimension that most
// gradients are summed over. A thread has one stripe of it, and sums as it walks:
//
//   bias of (N,C,H,W) in channels_last, [1, NHW, C]: stripe 5 of 100 has pixels 5, 105, 205...
//   of 8 channels, and leaves 8 partial sums
//   the same in NCHW, [NC, HW, 1]: a stripe has every 32nd vector of a map, and a warp leaves one
//
// With vectors, the elementwise ops find their operands on the thread's shelf: streams are ordered
// there one step ahead, and an operand that is fixed along the stripe is put there once.
#pragma once

#include "cuda/elementwise/elementwise.h"
#include "cuda/kernels.h"

namespace ne::cuda {

template <class F>
struct GradOutputArgs {
  SourceArgs<F> target;  // its data is null if the gradient is not wanted
  int32_t cell;          // of its sum on the shelf, or -1 if it is written element by element
};

constexpr int kMaxBuffered = 24;
constexpr int kMaxLinearTerms = 3;
constexpr int kMaxLinearStreams = kMaxLinearTerms + 2;  // with the gradient and a ReLU's result

template <class F>
struct BufferedArgs {
  struct Entry {
    SourceArgs<F> source;
    ChannelRange channels;
  };

  int32_t first_cell, count;
  Entry entries[F::kScalar ? 1 : kMaxBuffered];
};

template <class F>
struct WalkArgs {
  GridArgs<F> grid;
  SourceArgs<F> grad;
  typename F::Real* partial_sums;  // [slots][partials]
  uint32_t threads, partials;
  int32_t accumulators;
  int32_t lanes;  // threads that add up their sums, if vectors lie along the stripes; else 0
  uint32_t inner, along, stripes;  // the first two count vectors
  Divider by_inner, by_stripes;
  int32_t cells, vector_cells, step_cells;
  BufferedArgs<F> fixed, streams;
};

template <class F>
struct TermGradientArgs {
  TermArgs<F> term;
  GradOutputArgs<F> x, scale, bias, weight;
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
  GradOutputArgs<F> power_sum, dot, dx, dweight;
  typename F::Real p;
};

// Whether linear_gradient.cuh's kernel can take the plan.
bool is_linear(const ElementwiseGradientPlan& plan, const Walk& walk);

// Instantiated in gradient_*.cu.
template <class F>
struct GradientLauncher {
  static cudaError_t launch(const ElementwiseGradientPlan&, const Walk&, void*, cudaStream_t);
  static cudaError_t launch(const NormalizeGradientPlan&, const Walk&, void*, cudaStream_t);
};

}  // namespace ne::cuda
