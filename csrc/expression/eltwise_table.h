// The ops of eltwise, and the calls that go to ATen's own kernels.
#pragma once

#include "expression/expression.h"

namespace ne {

using BinaryOp = at::Tensor (*)(const at::Tensor&, const at::Tensor&);

struct EltwiseRow {
  enum class Group : uint8_t { kArithmetic, kComparison, kLogical, kBitwise, kWhere };
  static constexpr size_t kAnyNumber = 0;

  std::string_view name, alias;
  Group group;
  size_t inputs;
  std::optional<Fold> fold;  // if there is a kernel
  BinaryOp aten_op;
};

const EltwiseRow& find_eltwise_op(std::string_view name);
BinaryOp aten_op_of(Fold fold);

at::Tensor eltwise_in_aten(const Expression& expression, at::Device device);

}  // namespace ne
