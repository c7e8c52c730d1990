// Hands the backward kernels of one format to the host code.
#pragma once

#include "cuda/backward/fold_gradient.cuh"
#include "cuda/backward/linear_gradient.cuh"
#include "cuda/backward/lp_norm_gradient.cuh"
#include "cuda/backward/sum_gradient.cuh"

namespace ne::cuda {

template <class F>
Kernel<ElementwiseGradientArgs<F>> GradientKernels<F>::elementwise(Fold fold, bool is_linear) {
  if constexpr (F::kWidth == kLinearWidth) {
    if (is_linear) return handle_of(linear_gradient_kernel<F>);
  }
  return handle_of(fold == Fold::kSum ? sum_gradient_kernel<F> : fold_gradient_kernel<F>);
}

template <class F>
Kernel<LpNormGradientArgs<F>> GradientKernels<F>::normalize() {
  return handle_of(lp_norm_gradient_kernel<F>);
}

}  // namespace ne::cuda
