// The formulas in this folder are written once, over a value type V: a scalar on CUDA, a SIMD
// vector on the CPU. V has the arithmetic and comparison operators; a back end supplies the rest
// by specialising Lanes<V> (cuda/common/scalar_lanes.cuh, cpu/common/vector_lanes.h).
#pragma once

#include <type_traits>

#ifdef __CUDACC__
#define NE_INLINE __device__ __forceinline__
#define NE_HOST_DEVICE __host__ __device__
#else
#define NE_INLINE inline __attribute__((always_inline))
#define NE_HOST_DEVICE
#endif

namespace ne {

// A specialisation provides:
//
//   Real                      the type of one lane, float or double
//   select(mask, a, b)        mask ? a : b in each lane; mask is the result of a comparison
//   fma, abs, sqrt, rsqrt, pow, fmod
//   min, max                  propagate NaN
//   at_most, at_least         min and max with a bound that is never NaN, which can be cheaper
//   saturate                  clamps to [0, 1], and may turn NaN into 0; for float only
//   exp2, reciprocal          may be two units in the last place off, and flush subnormals
//   tanh, erfc, expm1, log1p  needed for double only
template <class V>
struct Lanes;

template <class V>
constexpr bool kIsDouble = std::is_same_v<typename Lanes<V>::Real, double>;

// Horner's rule, highest coefficient first.
template <class V, class... Lower>
NE_INLINE V polynomial(V x, float highest, Lower... lower) {
  V sum(highest);
  ((sum = Lanes<V>::fma(sum, x, V(lower))), ...);
  return sum;
}

}  // namespace ne
