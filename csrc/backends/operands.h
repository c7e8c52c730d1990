// Turns tensors into a plan's operands, and hands the plan to the back end of its device.
#pragma once

#include "backends/cpu.h"
#include "backends/cuda.h"
#include "dispatch/checks.h"

namespace ne {

// Returns the tensor's address and type. The caller fills in the strides.
inline Operand operand_at(const at::Tensor& tensor) {
  return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
          *kernel_dtype(tensor.scalar_type())};
}

// Whether the tensor is a 0-D one on the CPU that a GPU kernel must get as a number.
inline bool is_host_number(const at::Tensor& tensor, at::Device device) {
  return tensor.is_cpu() && !device.is_cpu();
}

// Gives a geometry the result's shape, and adds tensors to it as operands that broadcast to it.
class OperandList {
 public:
  OperandList(Geometry& geometry, at::IntArrayRef sizes, at::IntArrayRef strides, Operand first,
              at::Device device)
      : geometry_(geometry), device_(device) {
    geometry.rank = sizes.size();
    std::copy(sizes.begin(), sizes.end(), geometry.sizes.begin());
    std::copy(strides.begin(), strides.end(), first.strides.begin());
    geometry.operands.reserve(6);
    geometry.operands.push_back(first);
  }

  Geometry& geometry() const { return geometry_; }

  // Adds a tensor whose dimension 0 matches the result's first_dim.
  Source add(const at::Tensor& tensor, int64_t first_dim) {
    if (is_host_number(tensor, device_)) return {tensor.item<double>()};
    Operand& operand = geometry_.operands.emplace_back(operand_at(tensor));
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t d = 0; d < sizes.size(); ++d) {
      operand.strides[first_dim + d] = sizes[d] == 1 ? 0 : strides[d];
    }
    return {0, static_cast<int>(geometry_.operands.size()) - 1};
  }

  Source add(const at::Tensor& tensor) { return add(tensor, geometry_.rank - tensor.dim()); }

 private:
  Geometry& geometry_;
  const at::Device device_;
};

template <class Plan>
void launch(Plan&& plan, const at::Tensor& out) {
  out.is_cpu() ? cpu::run(plan) : cuda::run(std::forward<Plan>(plan), out);
}

}  // namespace ne
