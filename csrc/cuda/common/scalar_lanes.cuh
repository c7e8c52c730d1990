// Implements the primitives of math/lanes.h for a GPU thread's floats and doubles.
#pragma once

#include "math/lanes.h"

namespace ne {

template <class T>
struct ScalarLanes {
  using Real = T;

  static NE_INLINE T select(bool mask, T a, T b) { return mask ? a : b; }
  static NE_INLINE T fma(T a, T b, T c) { return ::fma(a, b, c); }
  static NE_INLINE T abs(T x) { return ::fabs(x); }
  static NE_INLINE T sqrt(T x) { return ::sqrt(x); }
  static NE_INLINE T rsqrt(T x) { return ::rsqrt(x); }
  static NE_INLINE T min(T a, T b) { return a < b || a != a ? a : b; }
  static NE_INLINE T max(T a, T b) { return a > b || a != a ? a : b; }
  static NE_INLINE T at_most(T x, T bound) { return Lanes<T>::min(x, bound); }
  static NE_INLINE T at_least(T x, T bound) { return Lanes<T>::max(x, bound); }
  // Inlined at every unrolled element, these two would be most of each kernel's code.
  static __device__ __noinline__ T pow(T a, T b) { return ::pow(a, b); }
  static __device__ __noinline__ T fmod(T a, T b) { return ::fmod(a, b); }
};

template <>
struct Lanes<float> : ScalarLanes<float> {
  static NE_INLINE float saturate(float x) { return __saturatef(x); }
  static NE_INLINE float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static NE_INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#if __CUDA_ARCH__ >= 800
  static NE_INLINE float min(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  static NE_INLINE float max(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
};

template <>
struct Lanes<double> : ScalarLanes<double> {
  static NE_INLINE double reciprocal(double x) { return 1 / x; }
  static __device__ __noinline__ double exp2(double x) { return ::exp2(x); }
  static __device__ __noinline__ double tanh(double x) { return ::tanh(x); }
  static __device__ __noinline__ double erfc(double x) { return ::erfc(x); }
  static __device__ __noinline__ double expm1(double x) { return ::expm1(x); }
  static __device__ __noinline__ double log1p(double x) { return ::log1p(x); }
};

}  // namespace ne
