// Typed dispatcher handles of the ops. The schemas in ops/ name the arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace ne {

using Numbers = c10::ArrayRef<double>;
using OptionalTensor = std::optional<at::Tensor>;

template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name, const char* overload = "") {
  const std::string qualified = std::string("torch_naryeltwise::") + name;
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(qualified.c_str(), overload)
      .template typed<Signature>();
}

template <class... Args>
struct OpHandles {
  explicit OpHandles(const char* name)
      : functional(find_op<at::Tensor(Args...)>(name)),
        out(find_op<void(Args..., const at::Tensor&)>(name, "out")) {}

  c10::TypedOperatorHandle<at::Tensor(Args...)> functional;
  c10::TypedOperatorHandle<void(Args..., const at::Tensor&)> out;
};

using EltwiseHandles = OpHandles<at::TensorList, std::string_view, Numbers, const OptionalTensor&,
                                 std::optional<c10::ArrayRef<at::Scalar>>, at::IntArrayRef>;
using FusedSumHandles = OpHandles<at::TensorList, std::string_view, Numbers, int64_t,
                                  std::string_view, Numbers, std::string_view, Numbers>;
using ShortcutHandles =
    OpHandles<at::TensorList, Numbers, const OptionalTensor&, std::string_view, std::string_view,
              Numbers, int64_t, std::string_view, Numbers, std::string_view, Numbers>;
using ActivationSumHandles =
    OpHandles<const at::Tensor&, const at::Tensor&, std::string_view, Numbers>;
using InPlaceActivationSum = void(const at::Tensor&, const at::Tensor&, std::string_view, Numbers);
using NormalizeHandles = OpHandles<const at::Tensor&, const OptionalTensor&, double, double,
                                   int64_t, std::optional<int64_t>, double>;

}  // namespace ne
