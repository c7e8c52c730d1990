// What a layer or RMS norm makes of the means over a row. Distances are measured from a center,
// which is the row's mean as far as Real can hold it. In an RMS norm, the center, the mean distance
// and the mean of g all count as 0.
#pragma once

#include <cmath>

#include "math/lanes.h"

namespace ne {

template <class Real>
struct RowStatistics {
  Real mean_distance, inverse_deviation;

  NE_INLINE RowStatistics(Real mean_square, Real mean_distance, double eps)
      : mean_distance(mean_distance) {
    const Real variance = mean_square - mean_distance * mean_distance;
    const Real padded = (variance < 0 ? 0 : variance) + Real(eps);
#ifdef __CUDACC__
    inverse_deviation = rsqrt(padded);
#else
    inverse_deviation = 1 / std::sqrt(padded);
#endif
  }

  template <class V>
  NE_INLINE V normalize(V distance) const {
    return Lanes<V>::fma(distance, V(inverse_deviation), V(-mean_distance * inverse_deviation));
  }
};

// Here g is the incoming gradient times the weight.
template <class Real>
struct RowGradient : RowStatistics<Real> {
  Real mean_g, mean_g_normalized;

  NE_INLINE RowGradient(const RowStatistics<Real>& row, Real mean_g_distance, Real mean_g)
      : RowStatistics<Real>(row),
        mean_g(mean_g),
        mean_g_normalized((mean_g_distance - row.mean_distance * mean_g) * row.inverse_deviation) {}

  // Scaling last keeps a gradient of 0 exact, however small the deviation is.
  template <class V>
  NE_INLINE V input_gradient(V normalized, V g) const {
    return Lanes<V>::fma(normalized, V(-mean_g_normalized), g - V(mean_g)) *
           V(this->inverse_deviation);
  }
};

}  // namespace ne
