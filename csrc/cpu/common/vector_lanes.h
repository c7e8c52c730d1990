// The primitives of math/lanes.h for ATen's SIMD vectors.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <cmath>

#include "math/activation.h"

// Marks a hot loop, which gets its own registers and everything that it calls inlined. Hardly any
// x86 processor lacks AVX2, so the kernels for those do without the inlining and its compile time.
#if defined(__x86_64__) && defined(CPU_CAPABILITY_DEFAULT)
#define NE_LOOP __attribute__((noinline))
#else
#define NE_LOOP __attribute__((noinline, flatten))
#endif

namespace ne {

template <class T>
struct Lanes<at::vec::Vectorized<T>> {
  using Real = T;
  using V = at::vec::Vectorized<T>;

  static NE_INLINE V select(V mask, V a, V b) { return V::blendv(b, a, mask); }
  static NE_INLINE V fma(V a, V b, V c) { return at::vec::fmadd(a, b, c); }
  static NE_INLINE V abs(V x) { return x.abs(); }
  static NE_INLINE V sqrt(V x) { return x.sqrt(); }
  static NE_INLINE V rsqrt(V x) { return x.rsqrt(); }
  static NE_INLINE V reciprocal(V x) { return x.reciprocal(); }
  static NE_INLINE V min(V a, V b) { return at::vec::minimum(a, b); }
  static NE_INLINE V max(V a, V b) { return at::vec::maximum(a, b); }
  static NE_INLINE V saturate(V x) { return at::vec::clamp(x, V(0), V(1)); }
  static NE_INLINE V at_most(V x, V bound) { return at::vec::clamp_max(x, bound); }
  static NE_INLINE V at_least(V x, V bound) { return at::vec::clamp_min(x, bound); }
  __attribute__((cold, noinline)) static V pow(V a, V b) { return a.pow(b); }
  static NE_INLINE V tanh(V x) { return x.tanh(); }
  static NE_INLINE V erfc(V x) { return x.erfc(); }
  static NE_INLINE V expm1(V x) { return x.expm1(); }
  static NE_INLINE V log1p(V x) { return x.log1p(); }

  static NE_INLINE V exp2(V x) {
    if constexpr (std::is_same_v<T, double>) {
      return x.exp2();
    } else {
      // ATen's exp2 is a call into the Sleef library, whereas this can be inlined. Adding the magic
      // number rounds x to an integer, and leaves that power of two's biased exponent in the low
      // bits. The ends of the clamp give 0 and infinity.
      const V magic(0x1.8p23f + 127);
      const V clamped = at::vec::clamp(x, V(-127), V(128));
      const V shifted = clamped + magic;
      const auto exponent = at::vec::cast<int32_t>(shifted) << at::vec::Vectorized<int32_t>(23);
      const V fraction = clamped - (shifted - magic);
      return at::vec::cast<float>(exponent) * polynomial(fraction, 1.3264729e-3f, 9.67151264e-3f,
                                                         0.0555073374f, 0.240222421f, 0.693146978f,
                                                         1.0f);
    }
  }

  // The vector routine is undefined where the quotient nears the end of the type's range.
  __attribute__((cold, noinline)) static V fmod(V a, V b) {
    const V risky = a.abs() > b.abs() * V(0x1p64);
    if (static_cast<uint32_t>(select(risky, V(1), V(0)).zero_mask()) == (1u << V::size()) - 1) {
      return a.fmod(b);
    }
    T as[V::size()], bs[V::size()];
    a.store(as);
    b.store(bs);
    for (int k = 0; k < V::size(); ++k) as[k] = std::fmod(as[k], bs[k]);
    return V::loadu(as);
  }
};

}  // namespace ne
