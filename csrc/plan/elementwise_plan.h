// What an elementwise kernel is to compute, as plain data:
//
//   out = activation(post_scale * fold over terms of coeff * weight * activation(x * scale + bias))
#pragma once

#include <limits>
#include <vector>

#include "math/activation.h"
#include "math/fold.h"
#include "plan/geometry.h"

namespace ne {

// A value that a kernel reads: a number, or the geometry's operand with this index.
struct Source {
  double number = 0;
  int operand = Geometry::kNone;

  bool is_number() const { return operand == Geometry::kNone; }
};

struct TermPlan {
  static constexpr int64_t kFullWidth = std::numeric_limits<int64_t>::max();

  Source x;
  Source scale{1.0};
  Source bias{-0.0};  // adding +0 would turn -0 into +0
  Activation activation;
  double coeff = 1;
  Source weight{1.0};          // a coefficient that lives in a tensor
  int64_t width = kFullWidth;  // the term covers this much of the channel dimension

  bool is_affine() const {
    return !scale.is_number() || !bias.is_number() || scale.number != 1 || bias.number != 0;
  }
  bool is_weighted() const { return coeff != 1 || !weight.is_number(); }
  bool is_narrow() const { return width != kFullWidth; }
  bool is_plain() const {
    return !is_affine() && !is_weighted() && !is_narrow() && activation.is_identity();
  }
};

// Moves the activation of a single term to the result, if that gives the same value.
void hoist_activation(std::vector<TermPlan>& terms, double post_scale, Activation& activation);

// Only the terms of a sum may be weighted, or narrow (have fewer channels than the result).
struct ElementwisePlan {
  Geometry geometry;  // the first operand is the output
  std::vector<TermPlan> terms;
  Fold fold = Fold::kSum;
  double post_scale = 1;
  Activation activation;
  bool in_double = false;

  const Operand& out() const { return geometry.operands[0]; }

  // Whether the result is activation(x * scale + bias).
  bool is_lone_term() const {
    return terms.size() == 1 && !terms[0].is_weighted() && post_scale == 1 &&
           terms[0].activation.is_identity();
  }

  void simplify();
  // Rewrites x + b[C] or x * gate as one term with a bias or a scale, which a kernel loads less
  // often than a second term.
  void absorb_broadcast_term();
};

}  // namespace ne
