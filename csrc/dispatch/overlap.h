// Decides whether a kernel may write an output while it reads an input.
#pragma once

#include <ATen/core/Tensor.h>

namespace ne {

enum class Overlap : uint8_t {
  kNone,
  kSame,     // the same view, element for element
  kCertain,  // they overlap, but are not the same view
  kUnknown,
};

Overlap overlap_of(const at::Tensor& out, const at::Tensor& input);

// Whether each element provably has an address of its own.
bool has_distinct_elements(const at::Tensor& tensor);

}  // namespace ne
