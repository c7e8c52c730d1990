// The derivatives of the functions in math/activation.h. At a kink they take PyTorch's value.
#pragma once

#include "math/activation.h"

namespace ne {
namespace math {

// Computes sigmoid(x) * sigmoid(-x) from the smaller factor, so that the subtraction loses nothing.
template <class V>
NE_INLINE V sigmoid_slope(V x) {
  const V small = logistic2(Lanes<V>::abs(x) * V(kLog2e));
  return small * (V(1) - small);
}

template <class V>
NE_INLINE V silu_slope(V x) {
  const V small = logistic2(Lanes<V>::abs(x) * V(kLog2e)), large = V(1) - small;
  return Lanes<V>::fma(x, small * large, Lanes<V>::select(x < V(0), small, large));
}

template <class V>
NE_INLINE V mish_slope(V unclamped) {
  using L = Lanes<V>;
  const V x = L::at_most(unclamped, V(20));
  const V e = L::exp2(x * V(kLog2e));
  const V n = e * (e + V(2));
  const V r = L::reciprocal(n + V(2));
  return L::fma(V(4) * (e * r) * x, (e + V(1)) * r, n * r);
}

template <class V>
NE_INLINE V gelu_slope(V x) {
  const V density = Lanes<V>::exp2(x * x * V(-0.5 * kLog2e)) * V(0.3989422804014327);
  return Lanes<V>::fma(x, density, normal_cdf(x));
}

template <class V>
NE_INLINE V gelu_tanh_slope(V unclamped) {
  using L = Lanes<V>;
  constexpr double kLinear = 2 * 0.7978845608028654, kCubic = kLinear * 0.044715;
  const V x = clamp(unclamped, V(-30), V(30));  // keeps x^3 finite; beyond, the slope is 0 or 1
  const V u = x * L::fma(x * x, V(kCubic), V(kLinear));
  return L::fma(x * sigmoid_slope(u), L::fma(x * x, V(3 * kCubic), V(kLinear)), sigmoid(u));
}

template <class V>
NE_INLINE V only_between(V x, V low, V high, V gradient) {
  return Lanes<V>::select(x <= low, V(0), Lanes<V>::select(x >= high, V(0), gradient));
}

template <class V>
NE_INLINE V relu_gradient(V x, V gradient) {
  return Lanes<V>::select(x <= V(0), V(0), gradient);
}

}  // namespace math

// Calls visitor with the function (x, gradient) -> gradient * activation'(x). Does nothing for
// the identity.
template <class V, class Real, class Visitor>
NE_INLINE void visit_derivative(const ActivationOf<Real>& activation, Visitor&& visitor) {
  using L = Lanes<V>;
  const Real* p = activation.parameters;
  const auto between = [&](Real low, Real high, Real slope) {
    visitor([=](V x, V g) { return math::only_between(x, V(low), V(high), g * V(slope)); });
  };
  switch (activation.kind) {
    case ActivationKind::kIdentity:
      return;
    case ActivationKind::kRelu:
      return visitor([](V x, V g) { return math::relu_gradient(x, g); });
    case ActivationKind::kRelu6:
      return between(0, 6, 1);
    case ActivationKind::kLeakyRelu:
      return visitor([slope = V(p[0])](V x, V g) { return L::select(x > V(0), g, g * slope); });
    case ActivationKind::kClippedRelu:
      return between(p[0], p[1], 1);
    case ActivationKind::kTanh:
      return visitor([](V x, V g) { return g * (V(4) * math::sigmoid_slope(x + x)); });
    case ActivationKind::kSigmoid:
      return visitor([](V x, V g) { return g * math::sigmoid_slope(x); });
    case ActivationKind::kSilu:
      return visitor([](V x, V g) { return g * math::silu_slope(x); });
    case ActivationKind::kMish:
      return visitor([](V x, V g) { return g * math::mish_slope(x); });
    case ActivationKind::kGelu:
      return visitor([](V x, V g) { return g * math::gelu_slope(x); });
    case ActivationKind::kGeluTanh:
      return visitor([](V x, V g) { return g * math::gelu_tanh_slope(x); });
    case ActivationKind::kHardswish:
      return visitor([](V x, V g) {
        const V inside = g * L::fma(x, V(1.0 / 3), V(0.5));
        return L::select(x <= V(-3), V(0), L::select(x < V(3), inside, g));
      });
    case ActivationKind::kHardsigmoid:
      return between(-3, 3, Real(1.0 / 6));
    case ActivationKind::kElu:
      return visitor([alpha = V(p[0])](V x, V g) {
        return L::select(x > V(0), g, g * (alpha * L::exp2(x * V(math::kLog2e))));
      });
    case ActivationKind::kSoftplus:
      return visitor([beta = V(p[0]), threshold = V(p[1])](V x, V g) {
        return L::select(x * beta > threshold, g, g * math::sigmoid(x * beta));
      });
    case ActivationKind::kPower:
      const V factor(p[0] * p[1]);
      if (p[0] == 0 || p[0] == 1) return visitor([=](V, V g) { return g * factor; });
      return math::visit_power(Real(p[0] - 1), V(p[1]), V(p[2]), [&](auto power) {
        visitor([=](V x, V g) { return g * (factor * power(x)); });
      });
  }
}

// Gives `share` to an input of max or min that equals the result, and 0 to the others. If the
// result is NaN every input gets it, as in torch.maximum.
template <class V>
NE_INLINE V if_extreme(V x, V extreme, V share) {
  using L = Lanes<V>;
  return L::select(x == extreme, share, L::select(extreme == extreme, V(0), share));
}

}  // namespace ne
