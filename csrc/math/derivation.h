// The arithmetic of a derivation's job; see plan/derivation_plan.h.
#pragma once

#include <cmath>

#include "plan/derivation_plan.h"

namespace ne {

// Runs the steps for `lanes` indices at once, and says if one of them exceeded a limit.
// load(operand, values) and store(operand, values) move that many values, and
// round(dtype, value) gives the nearest value of that type.
template <int kLanes, class Load, class Store, class Round>
NE_INLINE bool run_steps(const DerivationStep* steps, int count, int lanes,
                         double (&results)[kMostDerivationSteps][kLanes], Load load, Store store,
                         Round round) {
  bool has_failed = false;
  for (int s = 0; s < count; ++s) {
    const DerivationStep step = steps[s];
    double* __restrict const result = results[s];
    const double *const left = results[step.left], *const right = results[step.right];
    const auto each_lane = [&](auto formula) {
      for (int i = 0; i < lanes; ++i) result[i] = formula(i);
    };
    switch (step.kind) {
      case StepKind::kLoad:
        load(step.right, result);
        break;
      case StepKind::kNumber:
        each_lane([&](int) { return step.number; });
        break;
      case StepKind::kAdd:
        each_lane([&](int i) { return left[i] + right[i]; });
        break;
      case StepKind::kSubtract:
        each_lane([&](int i) { return left[i] - right[i]; });
        break;
      case StepKind::kMultiply:
        each_lane([&](int i) { return left[i] * right[i]; });
        break;
      case StepKind::kDivide:
        each_lane([&](int i) { return left[i] / right[i]; });
        break;
      case StepKind::kRoot:
        each_lane([&](int i) { return sqrt(left[i]); });
        break;
      case StepKind::kMagnitude:
        each_lane([&](int i) { return fabs(left[i]); });
        break;
      case StepKind::kRound:
        each_lane([&](int i) { return round(static_cast<DType>(step.right), left[i]); });
        break;
      case StepKind::kStore:
        store(step.right, left);
        break;
      case StepKind::kLimit:
        for (int i = 0; i < lanes; ++i) has_failed |= fabs(left[i]) > step.number;
    }
  }
  return has_failed;
}

// Whether a folded row with this sum of squares is too faint for float16, or may overflow it.
// A row of zeros is exact.
NE_INLINE bool misfits_float16(float squares, int columns, float faintest) {
  constexpr float kLargest = 65504;
  const bool is_faint = faintest > 0 && squares > 0 && squares < faintest * faintest * columns;
  return is_faint || squares > kLargest * kLargest;
}

}  // namespace ne
