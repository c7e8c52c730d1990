// What the ops do when an input needs a derivative.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

namespace ne {

inline bool needs_derivative(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return false;
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

inline bool needs_derivative(const std::optional<at::Tensor>& tensor) {
  return tensor && needs_derivative(*tensor);
}

inline bool needs_derivative(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const at::Tensor& tensor) { return needs_derivative(tensor); });
}

template <class NoTensor>
bool needs_derivative(const NoTensor&) {
  return false;
}

template <class... Args>
bool any_needs_derivative(const Args&... args) {
  return (needs_derivative(args) || ...);
}

}  // namespace ne
