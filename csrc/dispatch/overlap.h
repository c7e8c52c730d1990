// Decides whether a kernel may write an output while it reads an input.
#pragma once

#include <ATen/core/Tensor.h>

namespace ne {

enum class Overlap : uint8_t {
  kNone,
  kSame,     // element for element
  kCertain,  // in some other way
  kUnknown,
};

Overlap overlap_of(const at::Tensor& out, const at::Tensor& input);

// Whether each element provably has an address of its own.
bool has_distinct_elements(const at::Tensor& tensor);

}  // namespace ne
