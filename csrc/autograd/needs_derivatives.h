// Whether a call's arguments need derivatives.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace ne {

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

inline bool needs_derivative(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return false;
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || has_tangent(tensor);
}

// Whether a kernel may read the tensor's memory directly, with nothing in between to be told.
inline bool is_plain_data(const at::Tensor& tensor) {
  return !tensor.defined() || !(at::isTensorSubclassLike(tensor) || tensor._is_zerotensor());
}

// Whether a backward kernel can take the tensor, which it cannot for a higher derivative.
inline bool is_plain(const at::Tensor& tensor) {
  return is_plain_data(tensor) && !needs_derivative(tensor);
}

inline bool is_under_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

// Under torch.func a tensor shows only its innermost transform, so assume that an outer one
// differentiates it.
inline bool may_be_differentiated(const at::Tensor& tensor) {
  return needs_derivative(tensor) || is_under_transform();
}

// Whether the test holds for a tensor among a schema's arguments.
template <class... Args>
bool any_tensor(bool (*test)(const at::Tensor&), const Args&... args) {
  const auto holds_for = [&](const auto& argument) {
    using Argument = std::decay_t<decltype(argument)>;
    if constexpr (std::is_same_v<Argument, at::Tensor>) {
      return test(argument);
    } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
      return argument && test(*argument);
    } else if constexpr (std::is_same_v<Argument, at::TensorList>) {
      return std::any_of(argument.begin(), argument.end(), test);
    } else {
      return false;
    }
  };
  return (holds_for(args) || ...);
}

}  // namespace ne
