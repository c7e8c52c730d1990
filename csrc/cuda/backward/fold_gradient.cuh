// The backward kernel of a product, quotient, maximum or minimum.
#pragma once

#include "cuda/backward/stripe.cuh"
#include "math/derivative.h"

namespace ne::cuda {

// Computes the fold with term `skipped` replaced by 1. Pass -1 to skip none.
template <class F>
NE_INLINE void fold_without(typename Step<F>::Tile& result, int skipped,
                            const ElementwiseGradientArgs<F>& args, const Step<F>& step) {
  using S = Step<F>;
  using Real = typename F::Real;
#pragma unroll 1
  for (int t = 0; t < args.term_count; ++t) {
    typename S::Tile x;
    step.read(x, args.terms[t].term.x, step.live());
    if (t == skipped) S::map(x, [] { return Real(1); });
    if (t == 0) {
      S::map(result, [](Real a) { return a; }, x);
    } else {
      visit_nary_fold<Real>(args.fold, [&](auto f) { S::map(result, f, result, x); });
    }
  }
}

template <class F>
NE_INLINE void fold_gradient(const ElementwiseGradientArgs<F>& args, const Step<F>& step) {
  using S = Step<F>;
  using Real = typename F::Real;
  const uint32_t live = step.live();
  const bool selects = args.fold == Fold::kMax || args.fold == Fold::kMin;
  typename S::Tile grad, result = {}, x = {};
  step.read(grad, args.walk.grad, live);
  if (args.fold != Fold::kProd) fold_without(result, -1, args, step);
  if (selects) {
    typename S::Tile ties = {};
#pragma unroll 1
    for (int t = 0; t < args.term_count; ++t) {
      step.read(x, args.terms[t].term.x, live);
      S::map(ties, [](Real n, Real a, Real b) { return n + (a == b); }, ties, x, result);
    }
    S::map(grad, [](Real g, Real n) { return g / Lanes<Real>::max(n, 1); }, grad, ties);
  }
#pragma unroll 1
  for (int t = 0; t < args.term_count; ++t) {
    if (!S::wants(args.terms[t].x)) continue;
    // Dividing the result by this term would fail at zeros, so the others are multiplied instead.
    if (args.fold == Fold::kProd || (args.fold == Fold::kDiv && t == 0)) {
      fold_without(x, t, args, step);
      S::map(x, [](Real others, Real g) { return others * g; }, x, grad);
    } else {
      step.read(x, args.terms[t].term.x, live);
      const auto gradient = [=](Real a, Real r, Real g) {
        return selects ? if_extreme(a, r, g) : -g * (r / a);
      };
      S::map(x, gradient, x, result, grad);
    }
    step.emit(args.terms[t].x, x, live);
  }
}

template <class F>
__global__ void __launch_bounds__(tuning::kGradientThreads, tuning::kFoldGradientMinBlocks)
    fold_gradient_kernel(const __grid_constant__ ElementwiseGradientArgs<F> args) {
  walk_stripe<Step<F>>(args.walk, [&](const Step<F>& step) { fold_gradient(args, step); });
}

}  // namespace ne::cuda
