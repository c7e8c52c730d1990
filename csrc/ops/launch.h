// From tensors to a plan's operands, and from a plan to the back end of its device.
#pragma once

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"

namespace ne {

// Without strides.
inline Operand operand_at(const at::Tensor& tensor) {
  return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
          *kernel_dtype(tensor.scalar_type())};
}

// Whether the tensor is a 0-D one on the CPU that a GPU kernel must get as a number.
inline bool is_host_number(const at::Tensor& tensor, const at::Tensor& out) {
  return tensor.is_cpu() && !out.is_cpu();
}

template <class Plan>
void launch(const Plan& plan, const at::Tensor& out) {
  out.is_cpu() ? cpu::run(plan) : cuda::run(plan, out);
}

}  // namespace ne
