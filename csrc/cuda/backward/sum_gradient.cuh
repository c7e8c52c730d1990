// The backward kernel of a sum of terms. It computes again what it needs of the forward pass,
// and then each term's gradients.
#pragma once

#include "cuda/backward/stripe.cuh"
#include "math/derivative.h"

namespace ne::cuda {

template <class F>
class SumGradient {
 public:
  using Real = typename F::Real;

  NE_INLINE SumGradient(const ElementwiseGradientArgs<F>& args, const Step<F>& step)
      : args_(args), step_(step) {}

  NE_INLINE void run() {
    Tile total = {};
    if (!args_.activation.is_identity()) add_terms(total);
    step_.read_gated_gradient(grad_, args_.relu_result);
    visit_derivative<Real>(args_.activation, [&](auto f) { S::map(grad_, f, total, grad_); });
#pragma unroll 1
    for (int t = 0; t < args_.term_count; ++t) through_term(t);
  }

 private:
  using S = Step<F>;
  using Tile = typename S::Tile;
  using L = Lanes<Real>;

  NE_INLINE const TermArgs<F>& term(int t) const { return args_.terms[t].term; }

  NE_INLINE void multiply_by(Tile& values, const SourceArgs<F>& source, uint32_t mask) const {
    if (source.access == Access::kNumber && source.number == 1) return;
    step_.combine(values, source, mask, [](Real a, Real b) { return a * b; });
  }

  NE_INLINE void read_affine(Tile& values, int t, uint32_t mask) const {
    step_.read(values, term(t).x, mask);
    if (term(t).pattern == ScaleBiasPattern::kNone) return;
    Tile scale;
    step_.read(scale, term(t).scale, mask);
    step_.each_value(term(t).bias, mask, [&](int slab, int k, Real bias) {
      values[slab][k] = L::fma(values[slab][k], scale[slab][k], bias);
    });
  }

  NE_INLINE void read_activated(Tile& values, int t, uint32_t mask) const {
    read_affine(values, t, mask);
    if (term(t).activation.is_identity()) return;
    visit_activation<Real>(term(t).activation, [&](auto f) { S::map(values, f, values); });
  }

  NE_INLINE void add_terms(Tile& total) const {
#pragma unroll 1
    for (int t = 0; t < args_.term_count; ++t) {
      const uint32_t mask = step_.mask_of(term(t).channels);
      Tile values;
      read_activated(values, t, mask);
      multiply_by(values, term(t).weight, mask);
      each_element<S::kSlabs, F::kWidth>([&](int slab, int k) {
        Real& sum = total[slab][k];
        if (S::has(mask, slab)) sum = L::fma(values[slab][k], term(t).coeff, sum);
      });
    }
  }

  NE_INLINE void through_term(int t) {
    const TermGradientArgs<F>& outputs = args_.terms[t];
    const uint32_t mask = step_.mask_of(term(t).channels);
    const Real coeff = term(t).coeff * args_.post_scale;
    Tile grad, values;
    if (S::wants(outputs.weight)) {
      read_activated(values, t, mask);
      S::map(values, [=](Real g, Real a) { return g * coeff * a; }, grad_, values);
      step_.emit(outputs.weight, values, mask);
    }
    if (!S::wants(outputs.x) && !S::wants(outputs.scale) && !S::wants(outputs.bias)) return;
    const auto scaled = [=](Real g) { return g * coeff; };
    if (term(t).activation.is_identity()) {
      S::map(grad, scaled, grad_);
    } else {
      read_affine(grad, t, mask);
      visit_derivative<Real>(term(t).activation, [&](auto f) {
        S::map(grad, [=](Real at, Real g) { return f(at, scaled(g)); }, grad, grad_);
      });
    }
    multiply_by(grad, term(t).weight, mask);
    if (S::wants(outputs.bias)) step_.emit(outputs.bias, grad, mask);
    if (S::wants(outputs.scale)) {
      step_.each_value(term(t).x, mask,
                       [&](int slab, int k, Real x) { values[slab][k] = x * grad[slab][k]; });
      step_.emit(outputs.scale, values, mask);
    }
    if (S::wants(outputs.x)) {
      multiply_by(grad, term(t).scale, mask);
      step_.emit(outputs.x, grad, mask);
    }
  }

  const ElementwiseGradientArgs<F>& args_;
  const S& step_;
  Tile grad_;
};

template <class F>
__global__ void __launch_bounds__(tuning::kGradientThreads, tuning::kSumGradientMinBlocks)
    sum_gradient_kernel(const __grid_constant__ ElementwiseGradientArgs<F> args) {
  walk_stripe<Step<F>>(args.walk, [&](const Step<F>& step) { SumGradient<F>(args, step).run(); });
}

}  // namespace ne::cuda
