// The table of the names that eltwise's `op` takes, and the path of the calls that have no kernel
// here and go to ATen's.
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
  std::optional<Fold> fold;  // unset if only ATen computes the op
  BinaryOp aten_op;
};

const EltwiseRow& find_eltwise_op(std::string_view name);
BinaryOp aten_op_of(Fold fold);

at::Tensor eltwise_in_aten(const Expression& expression, at::Device device);

}  // namespace ne
