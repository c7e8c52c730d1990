// Argument checks that all ops share. Each message starts with the op's name.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "plan/geometry.h"

namespace ne {

// An argument's name, put together only if an error needs it: "the scale of inputs[2]".
struct ArgumentName {
  const char* name;
  int64_t index = -1;
  const char* part = nullptr;

  ArgumentName with(const char* its_part) const { return {name, index, its_part}; }
};

std::ostream& operator<<(std::ostream& stream, const ArgumentName& argument);

C10_ALWAYS_INLINE std::optional<DType> kernel_dtype(at::ScalarType type) {
  switch (type) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    case at::kBool:
    case at::kByte:
      return DType::kUInt8;
    case at::kChar:
      return DType::kInt8;
    case at::kShort:
      return DType::kInt16;
    case at::kInt:
      return DType::kInt32;
    case at::kLong:
      return DType::kInt64;
    default:
      return std::nullopt;
  }
}

// Checks each tensor of a call, and finds the one device that they are on.
class TensorChecker {
 public:
  explicit TensorChecker(const char* op) : op_(op) {}

  void check(const at::Tensor& tensor, const ArgumentName& argument);
  at::Device device() const { return device_.value_or(at::kCPU); }

 private:
  const char* op_;
  std::optional<at::Device> device_;
  ArgumentName first_on_device_ = {};
};

// Checks the range of a dimension that may be negative, and returns it counted from 0.
int64_t checked_dim(const char* op, const char* argument, int64_t dim, int64_t rank);

bool equal_ignoring_case(std::string_view given, std::string_view lower_case);

// Returns the table's row with this `name` or `alias`, or throws an error that lists them all.
template <class Table>
const auto& find_by_name(const Table& table, std::string_view name, const char* op,
                         const char* argument) {
  for (const auto& row : table) {
    if (equal_ignoring_case(name, row.name)) return row;
    if (!row.alias.empty() && equal_ignoring_case(name, row.alias)) return row;
  }
  std::string known;
  for (const auto& row : table) {
    known.append(known.empty() ? "" : ", ").append(row.name);
    if (!row.alias.empty()) known.append(", ").append(row.alias);
  }
  C10_THROW_ERROR(ValueError,
                  c10::str(op, ": unknown ", argument, " '", name, "'; known are ", known));
}

}  // namespace ne
