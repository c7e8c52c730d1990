// A call of normalize_bbox. It has the members that evaluate.h asks of an Expression.
#pragma once

#include "autograd/backward_request.h"
#include "dispatch/checks.h"

namespace ne {

struct Normalization {
  static constexpr const char* op = "normalize_bbox";

  at::Tensor x, weight;
  double weight_number, p, eps;
  int64_t start_dim, end_dim;  // counted from 0; an empty range for a 0-D x
  at::ScalarType dtype;

  at::ScalarType arithmetic() const { return dtype == at::kDouble ? at::kDouble : at::kFloat; }
  bool has_kernel() const { return true; }

  template <class Body>
  void each_tensor_arg(Body&& body) {
    body(x, ArgumentName{"x"}, true);
    body(weight, ArgumentName{"weight"}, false);
  }

  template <class Int>
  Layout<Int> layout() const;

  // The weight's shape over the summed dimensions, by its number of elements.
  template <class Int>
  Dims<Int> weight_shape() const;

  void run(const at::Tensor& out) const;
  at::Tensor reference(const Result<c10::SymInt>& result) const;

  ArgFlags needed_for(const ArgFlags& wanted) const;
  bool saves_result() const { return false; }
  std::optional<ArgTensors> run_backward(const BackwardRequest& request) const;
};

}  // namespace ne
