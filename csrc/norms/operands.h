// Gets the tensors of a Norm ready for a plan.
#pragma once

#include <ATen/ops/full.h>

#include "backends/operands.h"
#include "dispatch/evaluate.h"
#include "norms/norms.h"

namespace ne {

// Keeps alive the copies that a plan points to.
class KernelTensors {
 public:
  explicit KernelTensors(const Norm& call) : call_(call) {}

  // The tensor itself, unless the kernels cannot read its type or its device.
  const at::Tensor& readable(const at::Tensor& tensor) {
    const at::TensorOptions options = at::TensorOptions(call_.arithmetic()).device(call_.device);
    if (is_host_number(tensor, call_.device)) return keep(at::full({}, tensor.item(), options));
    const at::ScalarType type = tensor.scalar_type();
    if (type != call_.arithmetic() && !is_tuned(*kernel_dtype(type)))
      return keep(tensor.to(options));
    return tensor.is_neg() ? keep(tensor.resolve_neg()) : tensor;
  }

  const at::Tensor& keep(at::Tensor tensor) { return kept_.at(count_++) = std::move(tensor); }

  at::Tensor allocate(const Layout<int64_t>& layout, at::ScalarType dtype) const {
    return allocate_for_kernel({layout, dtype, call_.device});
  }

 private:
  const Norm& call_;
  std::array<at::Tensor, 12> kept_;
  int count_ = 0;
};

// The one stride with which the tensor, broadcast to `sizes`, walks the dimensions [first, end).
// There is none if those do not merge.
inline std::optional<int64_t> merged_stride(const at::Tensor& tensor, at::IntArrayRef sizes,
                                            int64_t first, int64_t end) {
  const at::IntArrayRef own_sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t shift = sizes.size() - own_sizes.size();
  int64_t step = 1, count = 1;
  for (int64_t d = end - 1; d >= first; count *= sizes[d--]) {
    if (sizes[d] == 1) continue;
    const int64_t stride = d < shift || own_sizes[d - shift] == 1 ? 0 : strides[d - shift];
    if (count == 1) step = stride;
    if (stride != step * count) return std::nullopt;
  }
  return step;
}

}  // namespace ne
