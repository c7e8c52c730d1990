// An LpNorm describes one call of normalize_bbox, which divides x by its p-norm over the
// dimensions from start_dim to end_dim:
//
//   weight * x / (sum of |x|^p + eps)^(1/p)
//
// For example, x (8,512,38,38) with start_dim = end_dim = 1 has 8*38*38 norms of 512 channels each,
// and a weight (512) scales each channel. Dimension 1 is "summed", and the others are "kept".
//
// dispatch/ and autograd/ use it like an Expression; expression/expression.h explains the methods.
#pragma once

#include "autograd/backward_request.h"
#include "dispatch/checks.h"
#include "plan/lp_norm_plan.h"

namespace ne {

struct LpNorm {
  static constexpr const char* op = "normalize_bbox";

  at::Tensor x, weight;
  double weight_number, p, eps;
  int64_t start_dim, end_dim;  // counted from 0; an empty range for a 0-D x
  at::ScalarType dtype;
  EpsForm eps_form;

  at::ScalarType arithmetic() const { return dtype == at::kDouble ? at::kDouble : at::kFloat; }
  bool has_kernel() const { return true; }

  template <class Body>
  void each_tensor_arg(Body&& body) {
    body(x, ArgumentName{"x"}, true);
    body(weight, ArgumentName{"weight"}, false);
  }

  template <class Int>
  Layout<Int> layout() const;

  // Returns the weight's shape over the summed dimensions, chosen by its number of elements. For
  // summed sizes (C,H,W) that is (1,1,1), (C,1,1) or (C,H,W).
  template <class Int>
  Dims<Int> weight_shape() const;

  void run(const at::Tensor& out) const;
  at::Tensor reference(const Result<c10::SymInt>& result) const;

  ArgFlags needed_for(const ArgFlags& wanted) const;
  bool saves_result() const { return false; }
  std::optional<ArgTensors> run_backward(const BackwardRequest& request) const;
};

}  // namespace ne
