// The binary functions that fold an expression's terms from the left.
#pragma once

#include "math/activation.h"

namespace ne {

// The order matters to is_nary and is_comparison: folds of any number of terms come first, and the
// comparisons, which give 1 or 0, come last.
enum class Fold {
  kSum,
  kProd,
  kMax,
  kMin,
  kDiv,
  kPow,
  kMod,
  kFmod,
  kPrelu,
  kEqual,
  kNotEqual,
  kGreater,
  kGreaterEqual,
  kLess,
  kLessEqual,
};

constexpr bool is_nary(Fold fold) { return fold <= Fold::kDiv; }
constexpr bool is_comparison(Fold fold) { return fold >= Fold::kEqual; }

namespace math {

// The remainder with the divisor's sign. It uses fmod, which is exact for any quotient.
template <class V>
NE_INLINE V mod(V a, V b) {
  using L = Lanes<V>;
  const V rest = L::fmod(a, b);
  const V along_divisor = L::select(b < V(0), V(0) - rest, rest);
  return L::select(along_divisor < V(0), rest + b, rest);
}

}  // namespace math

// visit_fold for the folds that take any number of terms.
template <class V, class Visitor>
NE_INLINE void visit_nary_fold(Fold fold, Visitor&& visitor) {
  if (fold == Fold::kProd) return visitor([](V a, V b) { return a * b; });
  if (fold == Fold::kMax) return visitor([](V a, V b) { return Lanes<V>::max(a, b); });
  if (fold == Fold::kMin) return visitor([](V a, V b) { return Lanes<V>::min(a, b); });
  if (fold == Fold::kDiv) return visitor([](V a, V b) { return a / b; });
}

// Calls visitor with the fold as a function from (V, V) to V. Does nothing for the sum, which
// the kernels fuse with each term's coefficient.
template <class V, class Visitor>
NE_INLINE void visit_fold(Fold fold, Visitor&& visitor) {
  using L = Lanes<V>;
  const auto compare = [&](auto test) {
    visitor([=](V a, V b) { return L::select(test(a, b), V(1), V(0)); });
  };
  switch (fold) {
    default:
      return visit_nary_fold<V>(fold, visitor);
    case Fold::kPow:
      return visitor([](V a, V b) { return L::pow(a, b); });
    case Fold::kMod:
      return visitor([](V a, V b) { return math::mod(a, b); });
    case Fold::kFmod:
      return visitor([](V a, V b) { return L::fmod(a, b); });
    case Fold::kPrelu:
      return visitor([](V a, V b) { return math::prelu(a, b); });
    case Fold::kEqual:
      return compare([](V a, V b) { return a == b; });
    case Fold::kNotEqual:
      return compare([](V a, V b) { return a != b; });
    case Fold::kGreater:
      return compare([](V a, V b) { return a > b; });
    case Fold::kGreaterEqual:
      return compare([](V a, V b) { return a >= b; });
    case Fold::kLess:
      return compare([](V a, V b) { return a < b; });
    case Fold::kLessEqual:
      return compare([](V a, V b) { return a <= b; });
  }
}

}  // namespace ne
