// Registers a batch, group, layer or RMS norm, as Family (registration.h) does the other ops. These
// have no out= overload, may return the sum beside the result, and may update running statistics.
#pragma once

#include "autograd/norm_node.h"
#include "dispatch/registration.h"

namespace ne {

inline Norm::Results evaluate(const Norm& call) {
  const bool has_kernel = call.device.is_cpu() || (call.device.is_cuda() && !is_rocm());
  const auto is_negated = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_neg();
  };
  if (has_kernel && call.x.numel() > 0 && !is_negated(call.running_mean) &&
      !is_negated(call.running_var))
    return call.run();
  Norm::Results results = call.reference();
  results.out = allocate<int64_t>({call.out_layout<int64_t>(), call.out_dtype, call.device})
                    .copy_(results.out);
  return results;
}

// Return is a tensor, or a tuple of the result and the sum.
template <auto describe, class Return = at::Tensor>
class NormFamily;

template <class Return, class... Args, Norm (*describe)(Args...)>
class NormFamily<describe, Return> {
 public:
  static void define(torch::Library& library, const char* name, const std::string& arguments) {
    name_ = name;
    define_op(library, name, "(" + arguments + (kHasSum ? ") -> (Tensor, Tensor)" : ") -> Tensor"),
              TORCH_FN(real), TORCH_FN(meta), TORCH_FN(autograd), TORCH_FN(formula));
  }

 private:
  using Results = Norm::Results;
  static constexpr bool kHasSum = !std::is_same_v<Return, at::Tensor>;

  static Return returned(Results results) {
    if constexpr (kHasSum) {
      return {std::move(results.out), std::move(results.sum)};
    } else {
      return std::move(results.out);
    }
  }

  static Return real(Args... args) { return returned(evaluate(describe(args...))); }
  static Return formula(Args... args) { return returned(describe(args...).reference()); }

  static Return meta(Args... args) {
    const Norm call = describe(args...);
    const auto empty = [&](Layout<c10::SymInt> layout, at::ScalarType dtype) {
      return allocate<c10::SymInt>({std::move(layout), dtype, call.device});
    };
    return returned({empty(call.out_layout<c10::SymInt>(), call.out_dtype),
                     kHasSum ? empty(call.sum_layout<c10::SymInt>(), call.dtype) : at::Tensor()});
  }

  static Return autograd(c10::DispatchKeySet keys, Args... args) {
    const auto redispatch = [&] {
      static const auto handle = find_op<Return(Args...)>(name_);
      const at::AutoDispatchBelowADInplaceOrView below;
      return handle.redispatch(keys & c10::after_autograd_keyset, args...);
    };
    if (!has_own_kernels(keys) || any_tensor(has_tangent, args...)) return formula(args...);
    if (!any_tensor(needs_derivative, args...)) return redispatch();
    const Norm call = describe(args...);
    return returned(record(call, [&]() -> Results {
      // The op does not return its statistics, so plain tensors go to the kernels directly.
      if (!any_tensor([](const at::Tensor& tensor) { return !is_plain_data(tensor); }, args...) &&
          !call.device.is_meta()) {
        const at::AutoDispatchBelowADInplaceOrView below;
        return evaluate(call);
      }
      if constexpr (kHasSum) {
        auto [out, sum] = redispatch();
        return {out, sum};
      } else {
        return {redispatch()};
      }
    }));
  }

  static inline const char* name_ = nullptr;
};

}  // namespace ne
