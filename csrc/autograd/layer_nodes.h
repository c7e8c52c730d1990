// The autograd nodes that the back end puts around convolutions, linear layers and means. A model
// has dozens of each, and in Python they would cost the host more than their kernels save the GPU.
// The caller has asked `can_record` of _fusion/graph/modes.py.
#pragma once

#include "dispatch/signatures.h"

namespace ne {

// A depthwise convolution or a stem, whose result has these sizes and type.
at::Tensor record_convolution(const at::Tensor& x, const at::Tensor& weight,
                              const OptionalTensor& bias, at::IntArrayRef stride,
                              at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                              at::IntArrayRef sizes, at::ScalarType dtype);

// PyTorch's linear layer, with this package's kernel for the bias's gradient.
at::Tensor record_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

// `branch` is a copy of x, or the means of its maps, and has no history yet. Gives it and a second
// name for x, whose gradients are then joined in one pass.
std::vector<at::Tensor> record_fork(const at::Tensor& x, const at::Tensor& branch);

}  // namespace ne
