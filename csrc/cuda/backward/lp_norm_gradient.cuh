// The backward kernel of normalize_bbox; plan/gradient_plan.h has its formulas.
#pragma once

#include "cuda/backward/stripe.cuh"
#include "math/lp_norm.h"

namespace ne::cuda {

template <class F>
using LpNormStep = Step<F, tuning::lp_norm_gradient_slabs(F::kWidth)>;

template <class F>
NE_INLINE void lp_norm_gradient(const LpNormGradientArgs<F>& args, const LpNormStep<F>& step) {
  using S = LpNormStep<F>;
  using Real = typename F::Real;
  const uint32_t live = step.live();
  // This kernel loads into registers. Buffering its four streams in shared memory would leave room
  // for too few threads.
  const typename S::Base& cursor = step;
  typename S::Stream grad_stream = {}, x_stream = {};
  typename S::Tile grad, x, factor, values = {};
  cursor.start_input(grad_stream, args.walk.grad, live);
  cursor.start_input(x_stream, args.x, live);
  cursor.read(factor, S::wants(args.dot) ? args.weight : args.inverse, live);
  cursor.finish_input(grad, grad_stream, args.walk.grad, live);
  cursor.finish_input(x, x_stream, args.x, live);

  const GradOutputArgs<F>& product = S::wants(args.dot) ? args.dot : args.dweight;
  if (S::wants(product)) {
    S::map(values, [](Real g, Real a, Real f) { return g * (a * f); }, grad, x, factor);
    step.emit(product, values, live);
  }
  if (S::wants(args.power_sum)) {
    visit_power_sum<Real>(args.p,
                          [&](auto add) { S::map(values, [=](Real a) { return add(0, a); }, x); });
    step.emit(args.power_sum, values, live);
  }
  if (S::wants(args.dx)) {
    cursor.read(values, args.weight, live);
    S::map(grad, [](Real g, Real weight) { return g * weight; }, grad, values);
    cursor.read(values, args.pull, live);
    visit_power_slope<Real>(args.p, [&](auto slope) {
      const auto dx = [=](Real g, Real a, Real pull, Real inverse) {
        return inverse * (g - pull * slope(a));
      };
      S::map(grad, dx, grad, x, values, factor);
    });
    step.emit(args.dx, grad, live);
  }
}

template <class F>
__global__ void __launch_bounds__(tuning::kGradientThreads, tuning::kLpNormGradientMinBlocks)
    lp_norm_gradient_kernel(const __grid_constant__ LpNormGradientArgs<F> args) {
  walk_stripe<LpNormStep<F>>(args.walk,
                             [&](const LpNormStep<F>& step) { lp_norm_gradient(args, step); });
}

}  // namespace ne::cuda
