// The activations' formulas. A kernel switches on the kind once, outside its loop:
//
//   visit_activation<V>(activation, [&](auto f) { for (V& x : values) x = f(x); });
#pragma once

#include "math/lanes.h"

namespace ne {

enum class ActivationKind {
  kIdentity,
  kRelu,
  kRelu6,
  kLeakyRelu,    // slope
  kClippedRelu,  // floor, ceiling
  kTanh,
  kSigmoid,
  kSilu,
  kMish,
  kGelu,
  kGeluTanh,
  kHardswish,
  kHardsigmoid,
  kElu,       // alpha
  kSoftplus,  // beta, threshold
  kPower,     // exp, scale, shift
};

constexpr int kMaxActivationParameters = 3;

template <class Real>
struct ActivationOf {
  ActivationKind kind = ActivationKind::kIdentity;
  Real parameters[kMaxActivationParameters] = {};

  NE_HOST_DEVICE bool is_identity() const { return kind == ActivationKind::kIdentity; }
};

using Activation = ActivationOf<double>;

template <class Real>
ActivationOf<Real> narrowed(const Activation& activation) {
  const double* p = activation.parameters;
  return {activation.kind, {Real(p[0]), Real(p[1]), Real(p[2])}};
}

namespace math {

constexpr double kLog2e = 1.4426950408889634;

// 1 / (1 + 2^t)
template <class V>
NE_INLINE V logistic2(V t) {
  return Lanes<V>::reciprocal(V(1) + Lanes<V>::exp2(t));
}

template <class V>
NE_INLINE V sigmoid(V x) {
  return logistic2(x * V(-kLog2e));
}

template <class V>
NE_INLINE V tanh(V x) {
  using L = Lanes<V>;
  if constexpr (kIsDouble<V>) {
    return L::tanh(x);
  } else {
    // The exponential form loses digits near zero, so a minimax fit (4e-8 relative error) takes
    // over there.
    const V square = x * x;
    const V fit = polynomial(square, 0.0164375805f, -0.0526718133f, 0.133207251f, -0.333329466f);
    const V near_zero = L::fma(x * square, fit, x);
    const V elsewhere = L::fma(V(-2), logistic2(x * V(2 * kLog2e)), V(1));
    return L::select(L::abs(x) < V(0.55), near_zero, elsewhere);
  }
}

template <class V>
NE_INLINE V mish(V x) {
  using L = Lanes<V>;
  // tanh(softplus(x)) = n / (n + 2). Above 20 that is 1 even in double, and n would overflow.
  const V e = L::exp2(L::at_most(x, V(20)) * V(kLog2e));
  const V n = e * (e + V(2));
  return x * L::at_most(n * L::reciprocal(n + V(2)), V(1));
}

// The standard normal distribution function.
template <class V>
NE_INLINE V normal_cdf(V x) {
  using L = Lanes<V>;
  if constexpr (kIsDouble<V>) {
    return V(0.5) * L::erfc(x * V(-0.7071067811865476));
  } else {
    // A minimax fit of log2(cdf(-|x|)), which keeps the lower tail's relative accuracy where
    // 1 + erf would cancel. It falls monotonically to -inf, so it needs no clamp.
    const V tail = L::exp2(polynomial(
        L::abs(x), -4.60104532e-9f, 1.98527729e-7f, -3.465296e-6f, 3.03793004e-5f, -1.13553433e-4f,
        -3.57688143e-4f, 7.39574106e-3f, -0.0527473241f, -0.459122837f, -1.15111458f, -1.0f));
    return L::select(x < V(0), tail, V(1) - tail);
  }
}

template <class V>
NE_INLINE V gelu_tanh(V x) {
  // (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
  constexpr double kFactor = -2 * kLog2e * 0.7978845608028654;
  return x * logistic2(x * Lanes<V>::fma(x * x, V(kFactor * 0.044715), V(kFactor)));
}

struct Relu {
  template <class V>
  NE_INLINE V operator()(V x) const {
    return Lanes<V>::at_least(x, V(0));
  }
};

template <class V>
NE_INLINE V clamp(V x, V floor, V ceiling) {
  return Lanes<V>::at_most(Lanes<V>::at_least(x, floor), ceiling);
}

template <class V>
NE_INLINE V hardsigmoid(V x) {
  return clamp(x + V(3), V(0), V(6)) * V(1.0 / 6);
}

template <class V>
NE_INLINE V hardswish(V x) {
  // The double nearest to 1/6 is below it, so the fma form would not give exactly 0 at -3.
  if constexpr (kIsDouble<V>) {
    return x * hardsigmoid(x);
  } else {
    return x * Lanes<V>::saturate(Lanes<V>::fma(x, V(1.0 / 6), V(0.5)));
  }
}

template <class V>
NE_INLINE V prelu(V x, V slope) {
  return Lanes<V>::select(x > V(0), x, x * slope);
}

// With their selections in other orders, elu and softplus cost the affine kernel six registers, and
// so a quarter of its resident blocks.
template <class V>
NE_INLINE V elu(V x, V alpha) {
  using L = Lanes<V>;
  if constexpr (kIsDouble<V>) {
    return L::select(x > V(0), x, alpha * L::expm1(x));
  } else {
    // e^x - 1 loses digits near zero, so a minimax fit (1e-7 relative error) takes over there.
    const V fit = polynomial(x, 6.80760806e-3f, 0.0410424843f, 0.1665636f, 0.499994636f);
    const V near_zero = L::fma(x * x, fit, x), elsewhere = L::exp2(x * V(kLog2e)) - V(1);
    return L::select(x > V(-0.5), L::select(x > V(0), x, alpha * near_zero), alpha * elsewhere);
  }
}

// log(1 + x) for x from 0 to 1. Adding the 1 would lose a small x.
template <class V>
NE_INLINE V log1p_of_fraction(V x) {
  if constexpr (kIsDouble<V>) {
    return Lanes<V>::log1p(x);
  } else {
    // A minimax fit, with 5e-8 relative error.
    return x * polynomial(x, 5.36482269e-3f, -0.0300657861f, 0.0792045221f, -0.137538016f,
                          0.191536546f, -0.248571634f, 0.33321324f, -0.499996483f, 1.0f);
  }
}

template <class V>
NE_INLINE V softplus(V x, V beta, V inverse_beta, V threshold) {
  using L = Lanes<V>;
  // log(1 + e^z) = max(z, 0) + log(1 + e^-|z|), which cannot overflow below any threshold.
  const V z = x * beta;
  const V tail = log1p_of_fraction(L::exp2(L::abs(z) * V(-kLog2e)));
  return L::select(z > threshold, x, L::fma(tail, inverse_beta, L::select(z > V(0), x, V(0))));
}

// Calls visitor with x -> (x * scale + shift)^exponent. Like torch.pow, it uses square roots for
// the exponents +-0.5, which differ from pow at -inf.
template <class V, class Real, class Visitor>
NE_INLINE void visit_power(Real exponent, V scale, V shift, Visitor&& visitor) {
  using L = Lanes<V>;
  const auto base = [=](V x) { return L::fma(x, scale, shift); };
  if (exponent == 1) return visitor(base);
  if (exponent == 2) return visitor([=](V x) { return base(x) * base(x); });
  if (exponent == 3) return visitor([=](V x) { return base(x) * base(x) * base(x); });
  if (exponent == Real(0.5)) return visitor([=](V x) { return L::sqrt(base(x)); });
  if (exponent == Real(-0.5)) return visitor([=](V x) { return L::rsqrt(base(x)); });
  visitor([=](V x) { return L::pow(base(x), V(exponent)); });
}

}  // namespace math

// Calls visitor with the activation as a function from V to V. Does nothing for the identity.
// Without kWithPower it does nothing for a power either, which spares a kernel six instantiations.
template <class V, bool kWithPower = true, class Real, class Visitor>
NE_INLINE void visit_activation(const ActivationOf<Real>& activation, Visitor&& visitor) {
  const Real* p = activation.parameters;
  switch (activation.kind) {
    case ActivationKind::kIdentity:
      return;
    case ActivationKind::kRelu:
      return visitor(math::Relu());
    case ActivationKind::kLeakyRelu:
      return visitor([slope = V(p[0])](V x) { return math::prelu(x, slope); });
    case ActivationKind::kRelu6:
    case ActivationKind::kClippedRelu: {
      // The two share one function, since every kernel is compiled once for each.
      const bool is_relu6 = activation.kind == ActivationKind::kRelu6;
      const V low(is_relu6 ? Real(0) : p[0]), high(is_relu6 ? Real(6) : p[1]);
      return visitor([=](V x) { return math::clamp(x, low, high); });
    }
    case ActivationKind::kTanh:
      return visitor([](V x) { return math::tanh(x); });
    case ActivationKind::kSigmoid:
      return visitor([](V x) { return math::sigmoid(x); });
    case ActivationKind::kSilu:
      return visitor([](V x) { return x * math::sigmoid(x); });
    case ActivationKind::kMish:
      return visitor([](V x) { return math::mish(x); });
    case ActivationKind::kGelu:
      return visitor([](V x) { return x * math::normal_cdf(x); });
    case ActivationKind::kGeluTanh:
      return visitor([](V x) { return math::gelu_tanh(x); });
    case ActivationKind::kHardswish:
      return visitor([](V x) { return math::hardswish(x); });
    case ActivationKind::kHardsigmoid:
      return visitor([](V x) { return math::hardsigmoid(x); });
    case ActivationKind::kElu:
      return visitor([alpha = V(p[0])](V x) { return math::elu(x, alpha); });
    case ActivationKind::kSoftplus: {
      const V beta(p[0]), inverse = Lanes<V>::reciprocal(beta), threshold(p[1]);
      return visitor([=](V x) { return math::softplus(x, beta, inverse, threshold); });
    }
    case ActivationKind::kPower:
      if constexpr (kWithPower) math::visit_power(Real(p[0]), V(p[1]), V(p[2]), visitor);
  }
}

}  // namespace ne
