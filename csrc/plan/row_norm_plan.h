// What the kernels of a layer or RMS norm are to compute, as plain data. For each row,
//
//   sum = x + residual, rounded to its type
//   out = (sum - mean) / sqrt(mean of (sum - mean)^2 + eps) * weight + bias
//
// An RMS norm takes the mean as 0. The backward pass finds the statistics again from the row, which
// it has to read anyway.
#pragma once

#include <cstdint>

#include "plan/dtype.h"

namespace ne {

// The strides are in elements. An operand that is not given has no data.
struct RowOperand {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t row = 0, column = 0;
};

struct RowNormPlan {
  int64_t rows, length;
  bool subtracts_mean;
  bool in_double;
  double eps;

  RowOperand x, residual, sum, out;
  RowOperand weight, bias;  // their row stride is 0

  // In the backward pass, `x` is the sum, and sum_grad is the gradient that reached it directly.
  RowOperand grad, sum_grad, dx;
  // How many of dweight and dbias to sum over the rows, in that order.
  int parameter_grads;
};

}  // namespace ne
