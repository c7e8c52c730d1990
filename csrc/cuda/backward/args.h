// The backward kernels' arguments; backward.h explains stripes, steps and accumulators.
#pragma once

#include "cuda/backward/backward.h"
#include "cuda/common/operand_args.h"

namespace ne::cuda {

template <class F>
struct GradOutputArgs {
  SourceArgs<F> target;  // its data is null if the gradient is not wanted
  int32_t cell;          // its accumulator's first cell, or -1 if it is not summed
};

constexpr int kMaxBuffered = 24;
// The linear kernel gains nothing in float32, so it is compiled for vectors of half types only.
constexpr int kLinearWidth = 8;
constexpr int kMaxLinearTerms = 3;
constexpr int kMaxLinearStreams = kMaxLinearTerms + 2;  // with the gradient and a ReLU's result

// Lists the operands that a thread loads into its SharedBuffer, from first_cell on.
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
  typename F::Real* partial_sums;  // [accumulators][partials]
  uint32_t threads, partials;
  int32_t accumulators;
  int32_t lanes;                   // as in Walk
  uint32_t inner, along, stripes;  // `inner` and `along` count vectors.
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
struct LpNormGradientArgs {
  WalkArgs<F> walk;
  SourceArgs<F> x, weight, inverse, pull;
  GradOutputArgs<F> power_sum, dot, dx, dweight;
  typename F::Real p;
};

// Says whether the kernel in linear_gradient.cuh can take the plan.
bool is_linear(const ElementwiseGradientPlan& plan, const Walk& walk);

// instances/ lists the formats that are compiled.
template <class F>
struct GradientKernels {
  static Kernel<ElementwiseGradientArgs<F>> elementwise(Fold fold, bool is_linear);
  static Kernel<LpNormGradientArgs<F>> normalize();
};

}  // namespace ne::cuda
