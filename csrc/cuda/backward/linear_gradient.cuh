// The backward kernel of the commonest sums: a few terms with no activation of their own, whose
// scales, biases and weights are fixed along a stripe. There the sum is
//
//   offset + sum over t of slope[t] * x[t]
//
// and with G for its gradient, every summed gradient follows from the sums of G and of G * x[t].
// All of that fits in registers, which spares each step most of sum_gradient.cuh's switches.
#pragma once

#include "cuda/backward/stripe.cuh"
#include "math/derivative.h"

namespace ne::cuda {

template <class F>
class LinearGradient {
 public:
  using S = Step<F, tuning::gradient_slabs(F::kWidth)>;

  NE_INLINE LinearGradient(const ElementwiseGradientArgs<F>& args, const S& first) : args_(args) {
    each_term([&](int t) {
      const Fixed fixed(term(t), args.post_scale, first);
      each_lane([&](int k) {
        slopes_[t][k] = fixed.weight[k] * fixed.scale[k];
        offset_[k] += fixed.bias_times(fixed.weight, k);
      });
    });
  }

  NE_INLINE void run(const S& step) {
    Tile grad, values = {};
    read_gradient(grad, step);
    if (args_.walk.accumulators > 0)
      add_up(grad_sum_, step, [&](int s, int k) { return grad[s][k]; });
    each_term([&](int t) {
      const TermGradientArgs<F>& outputs = args_.terms[t];
      if (S::wants(outputs.scale) || S::wants(outputs.weight)) {
        step.take_stream(values, term(t).x);
        add_up(dots_[t], step, [&](int s, int k) { return grad[s][k] * values[s][k]; });
      }
      if (!S::wants(outputs.x)) return;
      S::each([&](int s, int k) { values[s][k] = grad[s][k] * slopes_[t][k]; });
      step.write(outputs.x.target, values, step.live());
    });
  }

  NE_INLINE void finish(const S& first) const {
    if (args_.walk.accumulators == 0) return;
    each_term([&](int t) {
      const Fixed fixed(term(t), args_.post_scale, first);
      const auto emit = [&](const GradOutputArgs<F>& output, auto sum_at) {
        if (!S::wants(output) || first.live() == 0) return;
        Vector sums;
        each_lane([&](int k) { sums[k] = sum_at(k); });
        first.add_to_sum(output, sums);
      };
      emit(args_.terms[t].scale, [&](int k) { return fixed.weight[k] * dots_[t][k]; });
      emit(args_.terms[t].bias, [&](int k) { return fixed.weight[k] * grad_sum_[k]; });
      emit(args_.terms[t].weight, [&](int k) {
        return fixed.coeff * (fixed.scale[k] * dots_[t][k] + fixed.bias_times(grad_sum_, k));
      });
    });
  }

 private:
  using Tile = typename S::Tile;
  using Vector = typename S::Vector;

  struct Fixed {
    NE_INLINE Fixed(const TermArgs<F>& term, float post_scale, const S& step)
        : coeff(term.coeff * post_scale) {
      step.read_fixed(scale, term.scale);
      step.read_fixed(bias, term.bias);
      step.read_fixed(weight, term.weight);
      each_lane([&](int k) { weight[k] *= coeff; });
    }

    // A missing bias must contribute 0, even where 0 times infinity would give NaN.
    NE_INLINE float bias_times(const Vector& factors, int k) const {
      return bias[k] == 0 ? 0 : bias[k] * factors[k];
    }

    const float coeff;
    Vector scale, bias, weight;  // the weight includes the coeff
  };

  NE_INLINE const TermArgs<F>& term(int t) const { return args_.terms[t].term; }

  template <class Body>
  NE_INLINE void each_term(Body&& body) const {
#pragma unroll
    for (int t = 0; t < kMaxLinearTerms; ++t) {
      if (t > 0 && t >= args_.term_count) break;
      body(t);
    }
  }

  template <class Body>
  static NE_INLINE void each_lane(Body&& body) {
    each_element<1, F::kWidth>([&](int, int k) { body(k); });
  }

  template <class ValueAt>
  static NE_INLINE void add_up(Vector& sums, const S& step, ValueAt&& value_at) {
    S::each([&](int s, int k) {
      if (s == 0 || S::has(step.live(), s)) sums[k] += value_at(s, k);
    });
  }

  NE_INLINE void read_gradient(Tile& grad, const S& step) const {
    if (args_.activation.is_identity()) return step.read_gated_gradient(grad, args_.relu_result);
    Tile total;
    S::each([&](int s, int k) { total[s][k] = offset_[k]; });
    each_term([&](int t) {
      Tile x;
      step.take_stream(x, term(t).x);
      S::each([&](int s, int k) { total[s][k] = fmaf(x[s][k], slopes_[t][k], total[s][k]); });
    });
    step.read(grad, args_.walk.grad, step.live());
    visit_derivative<float>(args_.activation, [&](auto f) { S::map(grad, f, total, grad); });
  }

  const ElementwiseGradientArgs<F>& args_;
  Vector slopes_[kMaxLinearTerms] = {}, offset_ = {};
  Vector dots_[kMaxLinearTerms] = {}, grad_sum_ = {};
};

template <class F>
__global__ void __launch_bounds__(tuning::kGradientThreads, tuning::kLinearGradientMinBlocks)
    linear_gradient_kernel(const __grid_constant__ ElementwiseGradientArgs<F> args) {
  using S = typename LinearGradient<F>::S;
  const Stripe<F, S::kSlabs, kMaxLinearStreams> stripe(args.walk);
  LinearGradient<F> gradient(args, stripe.first_step());
  stripe.walk([&](const S& step) { gradient.run(step); });
  gradient.finish(stripe.first_step());
  stripe.write_sums();
}

}  // namespace ne::cuda
