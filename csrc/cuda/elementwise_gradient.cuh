// The backward kernel of the elementwise ops. It computes again what it needs of the forward
// pass, and then each term's gradients.
#pragma once

#include "cuda/gradient_walk.cuh"
#include "math/derivative.h"

namespace ne::cuda {

template <class F>
class ElementwiseGradient {
 public:
  using Real = typename F::Real;

  NE_INLINE ElementwiseGradient(const ElementwiseGradientArgs<F>& args, const Step<F>& step)
      : args_(args), step_(step) {}

  NE_INLINE void run() {
    Stream grad = {}, relu_result = {};
    const uint32_t live = step_.live();
    step_.start_input(grad, args_.walk.grad, live);
    step_.start_input(relu_result, args_.relu_result, live);
#pragma unroll
    for (int t = 0; t < kHeld; ++t) {
      if (t < args_.term_count) step_.start_input(held_[t], term(t).x, step_.mask_of(term(t)));
    }
    step_.finish_input(grad_, grad, args_.walk.grad, live);
    if (args_.relu_result.access != Access::kNumber) {
      Tile result;
      step_.finish_input(result, relu_result, args_.relu_result, live);
      S::map(grad_, [](Real y, Real g) { return math::relu_gradient(y, g); }, result, grad_);
    }
    args_.fold == Fold::kSum ? through_sum() : through_fold();
  }

 private:
  using S = Step<F>;
  using Tile = typename S::Tile;
  using Stream = typename S::Stream;
  using L = Lanes<Real>;
  // These inputs' loads are issued with the gradient's, and they are read only once.
  static constexpr int kHeld = tuning::kGradientHeldInputs;

  NE_INLINE const TermArgs<F>& term(int t) const { return args_.terms[t].term; }

  static NE_INLINE void multiply(Tile& to, const Tile& a, const Tile& b) {
    S::map(to, [](Real x, Real y) { return x * y; }, a, b);
  }

  NE_INLINE void read_input(Tile& x, int t, uint32_t mask) const {
    Stream stream = {};
    if (t >= kHeld) step_.start_input(stream, term(t).x, mask);
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        if (t == held) stream[slab] = held_[held][slab];
      }
    }
    step_.finish_input(x, stream, term(t).x, mask);
  }

  NE_INLINE void multiply_by(Tile& values, const SourceArgs<F>& source, uint32_t mask) const {
    if (source.access == Access::kNumber && source.number == 1) return;
    Tile factor;
    step_.read(factor, source, mask);
    multiply(values, values, factor);
  }

  NE_INLINE void read_affine(Tile& values, int t, uint32_t mask) const {
    read_input(values, t, mask);
    if (term(t).affine == Affine::kNone) return;
    Tile scale, bias;
    step_.read(scale, term(t).scale, mask);
    step_.read(bias, term(t).bias, mask);
    S::map(values, [](Real x, Real s, Real b) { return L::fma(x, s, b); }, values, scale, bias);
  }

  NE_INLINE void read_activated(Tile& values, int t, uint32_t mask) const {
    read_affine(values, t, mask);
    if (term(t).activation.kind == ActivationKind::kIdentity) return;
    visit_activation<Real>(term(t).activation, [&](auto f) { S::map(values, f, values); });
  }

  static NE_INLINE void chain(Tile& grad, const ActivationOf<Real>& activation, const Tile& at) {
    visit_derivative<Real>(activation, [&](auto f) { S::map(grad, f, at, grad); });
  }

  NE_INLINE void through_sum() {
    if (args_.activation.kind != ActivationKind::kIdentity) {
      Tile total = {};
#pragma unroll 1
      for (int t = 0; t < args_.term_count; ++t) {
        const uint32_t mask = step_.mask_of(term(t));
        Tile values;
        read_activated(values, t, mask);
        multiply_by(values, term(t).weight, mask);
#pragma unroll
        for (int i = 0; i < S::kSlabs * F::kWidth; ++i) {
          Real& sum = total[i / F::kWidth][i % F::kWidth];
          if (S::has(mask, i / F::kWidth))
            sum = L::fma(values[i / F::kWidth][i % F::kWidth], term(t).coeff, sum);
        }
      }
      chain(grad_, args_.activation, total);
    }
#pragma unroll 1
    for (int t = 0; t < args_.term_count; ++t) through_term(t);
  }

  NE_INLINE void through_term(int t) {
    const TermGradientArgs<F>& sinks = args_.terms[t];
    const uint32_t mask = step_.mask_of(term(t));
    const Real coeff = term(t).coeff * args_.post_scale;
    Tile grad, values;
    if (S::wants(sinks.weight)) {
      read_activated(values, t, mask);
      S::map(values, [=](Real g, Real a) { return g * coeff * a; }, grad_, values);
      step_.emit(sinks.weight, values, mask);
    }
    if (!S::wants(sinks.x) && !S::wants(sinks.scale) && !S::wants(sinks.bias)) return;
    const bool activates = term(t).activation.kind != ActivationKind::kIdentity;
    if (activates) read_affine(values, t, mask);
    S::map(grad, [=](Real g) { return g * coeff; }, grad_);
    if (activates) chain(grad, term(t).activation, values);
    multiply_by(grad, term(t).weight, mask);
    if (S::wants(sinks.bias)) step_.emit(sinks.bias, grad, mask);
    if (S::wants(sinks.scale)) {
      read_input(values, t, mask);
      multiply(values, values, grad);
      step_.emit(sinks.scale, values, mask);
    }
    if (S::wants(sinks.x)) {
      multiply_by(grad, term(t).scale, mask);
      step_.emit(sinks.x, grad, mask);
    }
  }

  // The fold with one term, if any, replaced by 1.
  NE_INLINE void fold_without(Tile& result, int skipped) const {
#pragma unroll 1
    for (int t = 0; t < args_.term_count; ++t) {
      Tile x;
      read_input(x, t, step_.live());
      if (t == skipped) S::map(x, [] { return Real(1); });
      if (t == 0) {
        S::map(result, [](Real a) { return a; }, x);
      } else {
        visit_nary_fold<Real>(args_.fold, [&](auto f) { S::map(result, f, result, x); });
      }
    }
  }

  NE_INLINE void through_fold() {
    const bool selects = args_.fold == Fold::kMax || args_.fold == Fold::kMin;
    Tile result = {}, x;
    if (args_.fold != Fold::kProd) fold_without(result, -1);
    if (selects) {
      Tile ties = {};
#pragma unroll 1
      for (int t = 0; t < args_.term_count; ++t) {
        read_input(x, t, step_.live());
        S::map(ties, [](Real n, Real a, Real b) { return n + (a == b); }, ties, x, result);
      }
      S::map(grad_, [](Real g, Real n) { return g / L::max(n, 1); }, grad_, ties);
    }
#pragma unroll 1
    for (int t = 0; t < args_.term_count; ++t) {
      if (!S::wants(args_.terms[t].x)) continue;
      // The product of the others, rather than a quotient, is right at zeros.
      if (args_.fold == Fold::kProd || (args_.fold == Fold::kDiv && t == 0)) {
        fold_without(x, t);
        multiply(x, x, grad_);
      } else {
        read_input(x, t, step_.live());
        const auto gradient = [=](Real a, Real r, Real g) {
          return selects ? if_extreme(a, r, g) : -g * (r / a);
        };
        S::map(x, gradient, x, result, grad_);
      }
      step_.emit(args_.terms[t].x, x, step_.live());
    }
  }

  const ElementwiseGradientArgs<F>& args_;
  const S& step_;
  Stream held_[kHeld] = {};
  Tile grad_;
};

template <class F>
__global__ void __launch_bounds__(tuning::kGradientThreads, tuning::kGradientMinBlocks)
    gradient_kernel(const __grid_constant__ ElementwiseGradientArgs<F> args) {
  walk_stripe(args.walk, [&](const Step<F>& step) { ElementwiseGradient<F>(args, step).run(); });
}

}  // namespace ne::cuda
