// What a backward kernel is to compute, as plain data.
#pragma once

#include "plan/elementwise_plan.h"

namespace ne {

// Where one gradient goes. If its operand is broadcast, the gradient is summed over those
// dimensions: a back end then leaves the operand alone, and returns partial sums.
struct Sink {
  int operand;
  int64_t width = TermPlan::kFullWidth;  // of the channel dimension
};

// An index into a plan's sinks.
using SinkId = int;
constexpr SinkId kUnwanted = -1;

struct GradientPlan {
  Geometry geometry;  // the first operand has no data, and only gives the result's memory order
  Source grad;
  std::vector<Sink> sinks;
  bool in_double = false;

  const Operand& operand_of(const Sink& sink) const { return geometry.operands[sink.operand]; }

  bool sums_along(const Sink& sink, int dim) const {
    return operand_of(sink).strides[dim] == 0 && geometry.sizes[dim] > 1;
  }

  bool is_summed(const Sink& sink) const {
    for (int dim = 0; dim < geometry.rank; ++dim) {
      if (sums_along(sink, dim)) return true;
    }
    return false;
  }
};

struct TermSinks {
  SinkId x = kUnwanted, scale = kUnwanted, bias = kUnwanted, weight = kUnwanted;
};

// The fold is a sum, or else a product, quotient, maximum or minimum of plain terms.
struct ElementwiseGradientPlan : GradientPlan {
  std::vector<TermPlan> terms;
  std::vector<TermSinks> term_sinks;
  Fold fold = Fold::kSum;
  double post_scale = 1;
  Activation activation;
  // The result, if its activation is a ReLU. The sum is then not computed again.
  Source relu_result;
};

// Run twice. First for each norm's power_sum of |x|^p and dot of grad * weight * x. Then, with
// inverse = (power_sum + eps)^(-1/p) and pull = dot / (power_sum + eps), for
//
//   dx = inverse * (grad * weight - pull * sign(x) |x|^(p - 1))
//   dweight = sum of grad * x * inverse
struct NormalizeGradientPlan : GradientPlan {
  Source x, weight, inverse, pull;
  double p = 2;
  SinkId power_sum = kUnwanted, dot = kUnwanted, dx = kUnwanted, dweight = kUnwanted;
};

}  // namespace ne
