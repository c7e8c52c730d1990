// An activation and its derivative as steps over runs of values. Every kernel that calls these
// shares their loops.
#pragma once

#include "cpu/common/map.h"
#include "math/derivative.h"

namespace ne::cpu::CPU_CAPABILITY {

// Both return their input, and leave `to` alone, if the activation is the identity.
template <class Real>
Values<Real> activate(int64_t count, Real* to, const Activation& activation, Values<Real> x) {
  visit_activation<Vec<Real>>(narrowed<Real>(activation),
                              [&](auto f) { x = map<Real>(count, {to}, f, x); });
  return x;
}

template <class Real>
Values<Real> chain_rule(int64_t count, Real* to, const Activation& activation, Values<Real> at,
                        Values<Real> grad) {
  visit_derivative<Vec<Real>>(narrowed<Real>(activation),
                              [&](auto f) { grad = map<Real>(count, {to}, f, at, grad.as_run()); });
  return grad;
}

// The same at x * scale + bias, which saves a step.
template <class Real>
Values<Real> affine_chain_rule(int64_t count, Real* to, const Activation& activation,
                               Values<Real> x, Run<Real> scale, Run<Real> bias, Values<Real> grad) {
  using V = Vec<Real>;
  visit_derivative<V>(narrowed<Real>(activation), [&](auto f) {
    const auto step = [f](V a, V s, V b, V g) { return f(Lanes<V>::fma(a, s, b), g); };
    grad = map<Real>(count, {to}, step, x, scale, bias, grad.as_run());
  });
  return grad;
}

}  // namespace ne::cpu::CPU_CAPABILITY
