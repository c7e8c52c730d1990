// The backward kernels' arguments; backward.h has the picture.
#pragma once

#include "cuda/backward/backward.h"
#include "cuda/common/operand_args.h"

namespace ne::cuda {

template <class F>
struct GradOutputArgs {
  SourceArgs<F> target;  // its data is null if the gradient is not wanted
  int32_t cell;          // of its sum on the shelf, or -1 if it is written element by element
};

constexpr int kMaxBuffered = 24;
// The linear kernel gains nothing in float32, so it is compiled for vectors of half types only.
constexpr int kLinearWidth = 8;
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

// instances/ lists the formats that are compiled.
template <class F>
struct GradientKernels {
  static Kernel<ElementwiseGradientArgs<F>> elementwise(Fold fold, bool is_linear);
  static Kernel<NormalizeGradientArgs<F>> normalize();
};

}  // namespace ne::cuda
