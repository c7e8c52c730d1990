// This folder makes the ops differentiable. A whole call becomes one node of autograd's graph, and
// saves only the tensors that the wanted gradients need.
//
// For example, take relu(x * scale + y) with x and y (8,64,7,7), where only scale (64) requires
// grad. The node saves x and the result, but not y. The backward kernel leaves partial sums of
// grad * (result > 0) * x, and GradientPass (gradient_pass.h) adds them up to the shape (64).
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace ne {

// Runs `forward`, which computes the call's result, and attaches the backward node to that result.
// With in_place, `forward` must overwrite and return the call's first tensor.
template <class Call>
at::Tensor record(Call& call, c10::function_ref<at::Tensor()> forward, bool in_place = false);

}  // namespace ne
