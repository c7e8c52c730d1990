// Registers a family's default and out= overloads, with all of their kernels. The family supplies
// one function, which checks the schema's arguments and describes the call:
//
//   Expression describe(at::TensorList inputs, std::string_view op);
//   TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
//     Family<describe>::define(m, "name", "Tensor[] inputs, *, str op");
//   }
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "ops/autograd.h"
#include "ops/evaluate.h"
#include "ops/signatures.h"

namespace ne {

template <class Real, class Meta, class Autograd>
void register_kernels(torch::Library& library, const std::string& name, Real real, Meta meta,
                      Autograd autograd) {
  using Key = c10::DispatchKey;
  for (const Key key : {Key::CPU, Key::CUDA, Key::CompositeExplicitAutograd}) {
    library.impl(name.c_str(), torch::dispatch(key, Real(real)));
  }
  library.impl(name.c_str(), torch::dispatch(Key::Meta, std::move(meta)));
  library.impl(name.c_str(), torch::dispatch(Key::Autograd, std::move(autograd)));
  // ATen's handlers of these views expect a mutating op to return its output.
  for (const Key key : {Key::Negative, Key::Conjugate}) {
    library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

// Lazy and XLA tensors can take views only above the level of a back end's kernels, so other
// devices get the formula as early as possible.
inline bool has_own_kernels(c10::DispatchKeySet keys) {
  using Backend = c10::BackendComponent;
  const Backend backend = keys.highestBackendKey();
  return backend == Backend::CPUBit || backend == Backend::CUDABit || backend == Backend::MetaBit;
}

template <auto describe>
class Family;

template <class Call, class... Args, Call (*describe)(Args...)>
class Family<describe> {
 public:
  // `arguments` must have a `*`, after which `out` is added.
  static void define(torch::Library& library, const char* name, const std::string& arguments) {
    name_ = name;
    const std::string out_name = name + std::string(".out");
    library.def((name + ("(" + arguments + ") -> Tensor")).c_str(), {at::Tag::pt2_compliant_tag});
    library.def((out_name + "(" + arguments + ", Tensor(a!) out) -> ()").c_str(),
                {at::Tag::pt2_compliant_tag});
    register_kernels(library, name, TORCH_FN(real), TORCH_FN(meta), TORCH_FN(autograd));
    register_kernels(library, out_name, TORCH_FN(real_out), TORCH_FN(meta_out),
                     TORCH_FN(autograd_out));
  }

  static const OpHandles<Args...>& handles() {
    static const OpHandles<Args...> handles(name_);
    return handles;
  }

 private:
  static at::Tensor real(Args... args) {
    Call call = describe(args...);
    return evaluate(call, infer<int64_t>(call));
  }

  static at::Tensor meta(Args... args) {
    Call call = describe(args...);
    return allocate(infer<c10::SymInt>(call));
  }

  static at::Tensor autograd(c10::DispatchKeySet keys, Args... args) {
    if (any_needs_derivative(args...) || !has_own_kernels(keys)) {
      Call call = describe(args...);
      return evaluate_reference(call);
    }
    const at::AutoDispatchBelowADInplaceOrView below;
    return handles().functional.redispatch(keys & c10::after_autograd_keyset, args...);
  }

  static void real_out(Args... args, const at::Tensor& out) {
    Call call = describe(args...);
    evaluate_into(call, out, "out");
  }

  static void meta_out(Args... args, const at::Tensor& out) {
    Call call = describe(args...);
    check_out(call.op, "out", out, infer<c10::SymInt>(call));
  }

  static void autograd_out(c10::DispatchKeySet keys, Args... args, const at::Tensor& out) {
    TORCH_CHECK(out.scalar_type() == at::kBool || !any_needs_derivative(args..., out), name_,
                ": out= does not support automatic differentiation, but an argument requires grad");
    const at::AutoDispatchBelowADInplaceOrView below;
    handles().out.redispatch(keys & c10::after_autograd_keyset, args..., out);
  }

  static inline const char* name_ = nullptr;
};

}  // namespace ne
