// This folder connects the ops to PyTorch's dispatcher. A family is an op and any out= overload.
// It supplies one function, which checks the schema's arguments and describes the call:
//
//   Expression describe(at::TensorList inputs, std::string_view op);
//   TORCH_LIBRARY_FRAGMENT(torch_naryeltwise, m) {
//     Family<describe>::define(m, "name", "Tensor[] inputs, *, str op");
//   }
//
// Family makes four kernels from that function. For a sum of x (8,64,7,7) and y (64,1,1):
//
//   real      allocates the (8,64,7,7) result and runs the CPU or CUDA kernel
//   meta      returns an empty tensor with the same sizes and strides
//   autograd  redispatches, and records a backward node if x or y requires grad
//   formula   computes x + y with ATen's ops
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "autograd/needs_derivatives.h"
#include "autograd/norm_node.h"
#include "autograd/recording.h"
#include "dispatch/evaluate.h"
#include "dispatch/evaluate_norm.h"
#include "dispatch/signatures.h"

namespace ne {

inline void refuse_tracing(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK(false, op.schema().name(),
              ": a TorchScript trace cannot hold this op's write. Call its Python wrapper, which "
              "is traced as PyTorch's own ops.");
}

// Defines an op and its twin `_formula_<op>`, which computes the same with ATen's ops. The Python
// wrappers give the twin to Inductor and to the ONNX exporter.
template <class Real, class Meta, class Autograd, class Formula>
void define_op(torch::Library& library, const std::string& name, const std::string& signature,
               Real real, Meta meta, Autograd autograd, Formula formula) {
  using Key = c10::DispatchKey;
  const auto implement = [&](const std::string& op, Key key, auto kernel) {
    library.impl(op.c_str(), torch::dispatch(key, std::move(kernel)));
  };
  // Dynamo refuses a strided view for any argument named `out`, so the twin calls it `into`.
  std::string formula_signature = signature;
  if (const size_t place = signature.rfind(" out)"); place != std::string::npos) {
    formula_signature.replace(place + 1, 3, "into");
  }
  for (const std::string& op : {name, "_formula_" + name}) {
    library.def((op + (op == name ? signature : formula_signature)).c_str(),
                {at::Tag::pt2_compliant_tag});
    // A C++ autograd function cannot run under torch.func. PyTorch does not document this key, so
    // the tests pin it.
    implement(op, Key::FuncTorchDynamicLayerFrontMode, formula);
    // ATen's fallbacks for negated and conjugated views expect a mutating op to return its output.
    // These ops return nothing, so they skip the fallbacks.
    implement(op, Key::Negative, torch::CppFunction::makeFallthrough());
    implement(op, Key::Conjugate, torch::CppFunction::makeFallthrough());
  }
  // Nested tensors reach the real kernel only so that its error can name the argument.
  for (const Key key : {Key::CPU, Key::CUDA, Key::CompositeExplicitAutograd, Key::NestedTensorCPU,
                        Key::NestedTensorCUDA})
    implement(name, key, real);
  implement(name, Key::Meta, meta);
  implement(name, Key::Autograd, autograd);
  // A TorchScript trace would silently lose an op that only writes.
  if (signature.find("-> ()") != std::string::npos) {
    implement(name, Key::Tracer, torch::CppFunction::makeFromBoxedFunction<refuse_tracing>());
  }
  implement("_formula_" + name, Key::CompositeImplicitAutograd, formula);
  implement("_formula_" + name, Key::Tracer, formula);
}

// Whether the device uses this package's kernels. Any other gets the formula already at the
// autograd key, because lazy and XLA tensors cannot take views inside a back end's kernel.
inline bool has_own_kernels(c10::DispatchKeySet keys) {
  using Backend = c10::BackendComponent;
  const Backend backend = keys.highestBackendKey();
  return backend == Backend::CPUBit || backend == Backend::MetaBit ||
         (backend == Backend::CUDABit && !is_rocm());
}

// Return is a tensor, or NormAndSum for a norm that returns its sum too.
template <auto describe, class Return = at::Tensor>
class Family;

template <class Return, class Call, class... Args, Call (*describe)(Args...)>
class Family<describe, Return> {
 public:
  // `arguments` must have a `*`, after which `out` is added. A Norm gets no such overload.
  static void define(torch::Library& library, const char* name, const std::string& arguments) {
    name_ = name;
    define_op(library, name, "(" + arguments + (kHasSum ? ") -> (Tensor, Tensor)" : ") -> Tensor"),
              TORCH_FN(real), TORCH_FN(meta), TORCH_FN(autograd), TORCH_FN(formula));
    if constexpr (!kIsNorm) {
      define_op(library, name + std::string(".out"), "(" + arguments + ", Tensor(a!) out) -> ()",
                TORCH_FN(real_out), TORCH_FN(meta_out), TORCH_FN(autograd_out),
                TORCH_FN(formula_out));
    }
  }

 private:
  static constexpr bool kIsNorm = std::is_same_v<Call, Norm>;
  static constexpr bool kHasSum = std::is_same_v<Return, NormAndSum>;
  using Results = std::conditional_t<kIsNorm, Norm::Results, at::Tensor>;

  static Return returned(Results results) {
    if constexpr (kHasSum) {
      return {std::move(results.out), std::move(results.sum)};
    } else if constexpr (kIsNorm) {
      return std::move(results.out);
    } else {
      return results;
    }
  }

  static Results results_of(Return value) {
    if constexpr (kHasSum) {
      return {std::get<0>(std::move(value)), std::get<1>(std::move(value))};
    } else {
      return {std::move(value)};
    }
  }

  static Return real(Args... args) {
    Call call = describe(args...);
    return returned(evaluate(call));
  }

  static Return meta(Args... args) {
    Call call = describe(args...);
    return returned(evaluate_meta(call));
  }

  static Return formula(Args... args) {
    Call call = describe(args...);
    return returned(evaluate_reference(call));
  }

  static Return autograd(c10::DispatchKeySet keys, Args... args) {
    const auto redispatch = [&] {
      static const auto handle = find_op<Return(Args...)>(name_);
      const at::AutoDispatchBelowADInplaceOrView below;
      return handle.redispatch(keys & c10::after_autograd_keyset, args...);
    };
    if (!has_own_kernels(keys)) return formula(args...);
    if (!any_tensor(needs_derivative, args...)) return redispatch();
    Call call = describe(args...);
    if (call.dtype == at::kBool) return redispatch();
    if (!call.has_kernel() || any_tensor(has_tangent, args...))
      return returned(evaluate_reference(call));
    return returned(record(call, [&]() -> Results {
      if constexpr (kIsNorm) {
        // The op does not return its statistics, so plain tensors go to the kernels directly.
        if (!any_tensor([](const at::Tensor& tensor) { return !is_plain_data(tensor); }, args...) &&
            !call.device.is_meta()) {
          const at::AutoDispatchBelowADInplaceOrView below;
          return evaluate(call);
        }
      }
      return results_of(redispatch());
    }));
  }

  static void real_out(Args... args, const at::Tensor& out) {
    Call call = describe(args...);
    evaluate_into(call, out, "out");
  }

  static void meta_out(Args... args, const at::Tensor& out) {
    Call call = describe(args...);
    check_out(call.op, "out", out, infer<c10::SymInt>(call));
  }

  static void refuse_derivatives(Args... args, const at::Tensor& out) {
    TORCH_CHECK(out.scalar_type() == at::kBool || !any_tensor(needs_derivative, args..., out),
                name_,
                ": out= does not support automatic differentiation, but an argument requires grad");
  }

  static void formula_out(Args... args, const at::Tensor& out) {
    refuse_derivatives(args..., out);
    meta_out(args..., out);
    out.copy_(formula(args...));
  }

  static void autograd_out(c10::DispatchKeySet keys, Args... args, const at::Tensor& out) {
    refuse_derivatives(args..., out);
    static const auto handle = find_op<void(Args..., const at::Tensor&)>(name_, "out");
    const at::AutoDispatchBelowADInplaceOrView below;
    handle.redispatch(keys & c10::after_autograd_keyset, args..., out);
  }

  static inline const char* name_ = nullptr;
};

}  // namespace ne
