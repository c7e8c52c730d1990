// Typed dispatcher handles of the ops. The schemas in ops/ name the arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace ne {

using Numbers = c10::ArrayRef<double>;
using OptionalTensor = std::optional<at::Tensor>;
using OptionalType = std::optional<at::ScalarType>;

using NormAndSum = std::tuple<at::Tensor, at::Tensor>;

// Returns an undefined tensor for an argument that was left out.
inline at::Tensor given(const OptionalTensor& tensor) { return tensor.value_or(at::Tensor()); }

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
using LpNormHandles = OpHandles<const at::Tensor&, const OptionalTensor&, double, double, int64_t,
                                std::optional<int64_t>, double, std::string_view>;

using BatchNorm = at::Tensor(const at::Tensor&, const OptionalTensor&, const OptionalTensor&,
                             const OptionalTensor&, const OptionalTensor&, bool, double, double,
                             std::string_view, const OptionalTensor&, std::string_view, Numbers,
                             Numbers, OptionalType);
using GroupNorm = at::Tensor(const at::Tensor&, int64_t, const OptionalTensor&,
                             const OptionalTensor&, double, std::string_view, const OptionalTensor&,
                             std::string_view, Numbers, Numbers, OptionalType);
using LayerNorm = at::Tensor(const at::Tensor&, c10::SymIntArrayRef, const OptionalTensor&,
                             const OptionalTensor&, double, OptionalType);
using RmsNorm = at::Tensor(const at::Tensor&, c10::SymIntArrayRef, const OptionalTensor&,
                           std::optional<double>, OptionalType);
using AddLayerNorm = NormAndSum(const at::Tensor&, const at::Tensor&, c10::SymIntArrayRef,
                                const OptionalTensor&, const OptionalTensor&, double, OptionalType);
using AddRmsNorm = NormAndSum(const at::Tensor&, const at::Tensor&, c10::SymIntArrayRef,
                              const OptionalTensor&, std::optional<double>, OptionalType);

using Convolve = std::tuple<std::vector<int64_t>, OptionalTensor>(
    const at::Tensor&, const at::Tensor&, const at::Tensor&, const OptionalTensor&,
    const OptionalTensor&, const OptionalTensor&, std::string_view, Numbers, std::string_view,
    Numbers, bool, at::IntArrayRef, at::IntArrayRef, at::IntArrayRef, const OptionalTensor&,
    const OptionalTensor&, const OptionalTensor&, bool, std::optional<int64_t>);
using DepthwiseInputGradient = bool(const at::Tensor&, const at::Tensor&, const at::Tensor&,
                                    at::IntArrayRef, at::IntArrayRef);
using DepthwiseWeightGradients = OptionalTensor(const at::Tensor&, const at::Tensor&,
                                                const at::Tensor&, at::IntArrayRef,
                                                at::IntArrayRef);

}  // namespace ne
