// What a backward kernel is to compute, as plain data.
#pragma once

#include "plan/elementwise_plan.h"

namespace ne {

// Names the operand that receives one gradient. If that operand is broadcast, the gradient must be
// summed over those dimensions: a back end then leaves it alone, and returns partial sums.
struct GradOutput {
  int operand;
  int64_t width = TermPlan::kFullWidth;  // of the channel dimension
};

// An index into GradientPlan::outputs.
using GradOutputId = int;
constexpr GradOutputId kUnwanted = -1;

struct GradientPlan {
  Geometry geometry;  // the first operand has no data, and only gives the result's memory order
  Source grad;
  std::vector<GradOutput> outputs;
  bool in_double = false;

  const Operand& operand_of(const GradOutput& output) const {
    return geometry.operands[output.operand];
  }

  bool sums_along(const GradOutput& output, int dim) const {
    return operand_of(output).strides[dim] == 0 && geometry.sizes[dim] > 1;
  }

  bool is_summed(const GradOutput& output) const {
    for (int dim = 0; dim < geometry.rank; ++dim) {
      if (sums_along(output, dim)) return true;
    }
    return false;
  }
};

struct TermGradOutputs {
  GradOutputId x = kUnwanted, scale = kUnwanted, bias = kUnwanted, weight = kUnwanted;
};

// The fold is a sum, or else a product, quotient, maximum or minimum of plain terms.
struct ElementwiseGradientPlan : GradientPlan {
  std::vector<TermPlan> terms;
  std::vector<TermGradOutputs> term_outputs;
  Fold fold = Fold::kSum;
  double post_scale = 1;
  Activation activation;
  // The forward result, if its activation is a ReLU. Its sign saves computing the sum again.
  Source relu_result;
};

// This plan runs twice. The first pass computes, for each norm, power_sum = sum of |x|^p and
// dot = sum of grad * weight * x. With inverse = (power_sum + eps)^(-1/p) and
// pull = dot / (power_sum + eps), the second pass computes
//
//   dx = inverse * (grad * weight - pull * sign(x) |x|^(p - 1))
//   dweight = sum of grad * x * inverse
struct LpNormGradientPlan : GradientPlan {
  Source x, weight, inverse, pull;
  double p = 2;
  GradOutputId power_sum = kUnwanted, dot = kUnwanted, dx = kUnwanted, dweight = kUnwanted;
};

}  // namespace ne
