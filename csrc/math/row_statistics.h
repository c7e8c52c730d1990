// What a layer or RMS norm makes of a row's means. Distances are measured from a center, which is
// the row's mean as far as Real can hold it, or 0 in an RMS norm.
#pragma once

#include <cmath>

#include "math/lanes.h"
#include "plan/row_norm_plan.h"

namespace ne {

template <class Real>
struct RowStatistics {
  Real center, mean_rest, inverse_deviation;

  NE_INLINE RowStatistics(const RowNormPlan& plan, Real center, Real mean_distance,
                          Real mean_square)
      : center(center), mean_rest(plan.subtracts_mean ? mean_distance : 0) {
    const Real variance = mean_square - mean_rest * mean_rest;
    const Real padded = (variance < 0 ? 0 : variance) + Real(plan.eps);
#ifdef __CUDACC__
    inverse_deviation = rsqrt(padded);
#else
    inverse_deviation = 1 / std::sqrt(padded);
#endif
  }

  template <class V>
  NE_INLINE V normalize(V x) const {
    return Lanes<V>::fma(x - V(center), V(inverse_deviation), V(-mean_rest * inverse_deviation));
  }
};

// Here g is the incoming gradient times the weight.
template <class Real>
struct RowGradient : RowStatistics<Real> {
  Real slope, offset;

  NE_INLINE RowGradient(const RowStatistics<Real>& row, const RowNormPlan& plan, Real mean_g,
                        Real mean_g_distance)
      : RowStatistics<Real>(row) {
    const Real inverse = row.inverse_deviation, shared_g = plan.subtracts_mean ? mean_g : 0;
    slope = -inverse * ((mean_g_distance - row.mean_rest * shared_g) * inverse);
    offset = -inverse * shared_g;
  }

  template <class V>
  NE_INLINE V input_gradient(V normalized, V g) const {
    using L = Lanes<V>;
    return L::fma(g, V(this->inverse_deviation), L::fma(normalized, V(slope), V(offset)));
  }
};

}  // namespace ne
