// The two halves of a p-norm: adding up |x|^p, and turning that sum into a factor.
// Without kAnyP, p is 1 or 2, and the code for other powers is left out.
#pragma once

#include <cfloat>
#include <cmath>

#include "math/lanes.h"
#include "plan/lp_norm_plan.h"

namespace ne {

// Calls visitor with the function (sum, x) -> sum + |x|^p.
template <class V, bool kAnyP = true, class Real, class Visitor>
NE_INLINE void visit_power_sum(Real p, Visitor&& visitor) {
  using L = Lanes<V>;
  if (p == 2) {
    visitor([](V sum, V x) { return L::fma(x, x, sum); });
  } else if (!kAnyP || p == 1) {
    visitor([](V sum, V x) { return sum + L::abs(x); });
  } else {
    visitor([=](V sum, V x) { return sum + L::pow(L::abs(x), V(p)); });
  }
}

// Calls visitor with the function x -> sign(x) |x|^(p - 1), which is taken as 0 at 0.
template <class V, class Real, class Visitor>
NE_INLINE void visit_power_slope(Real p, Visitor&& visitor) {
  using L = Lanes<V>;
  const auto signed_like = [](V x, V size) {
    return L::select(x > V(0), size, L::select(x < V(0), V(0) - size, x));
  };
  if (p == 2) {
    visitor([](V x) { return x; });
  } else if (p == 1) {
    visitor([=](V x) { return signed_like(x, V(1)); });
  } else {
    visitor([=](V x) { return signed_like(x, L::pow(L::abs(x), V(p - 1))); });
  }
}

// Returns the inverse of the divisor. A p other than 1 or 2 needs double, since the root magnifies
// the rounding error of 1/p.
template <class Real, bool kAnyP = true>
NE_INLINE Real inverse_norm(std::conditional_t<kAnyP, double, Real> sum, decltype(sum) p,
                            decltype(sum) eps, EpsForm form) {
  if (form == EpsForm::kOutside) {
    const bool is_any = kAnyP && p != 1 && p != 2;
    sum = is_any ? std::pow(sum, 1 / p) : p == 2 ? std::sqrt(sum) : sum;
    p = 1;
  }
  const auto total = form != EpsForm::kFloor ? sum + eps : sum < eps ? eps : sum;
  if constexpr (!kAnyP) {
    if (p == 2) return Lanes<Real>::rsqrt(total);
  }
  const auto inverse =
      kAnyP && p != 1 && p != 2 ? std::pow(total, -1 / p) : 1 / (p == 2 ? std::sqrt(total) : total);
  // A small p sends eps^(-1/p) past the type's range, and zeros must still give zeros.
  const Real largest = std::is_same_v<Real, float> ? FLT_MAX : DBL_MAX;
  return total > 0 && inverse > largest ? largest : Real(inverse);
}

}  // namespace ne
