// Takes a described call to its result: checks the tensors, infers the layout, allocates, and runs
// the kernel or the ATen formula. A Call is an Expression or an LpNorm.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty_strided.h>

#include "backends/cuda.h"
#include "backends/huge_pages.h"
#include "dispatch/checks.h"
#include "dispatch/layout.h"
#include "dispatch/overlap.h"

namespace ne {

template <class Call, class Body>
void each_tensor(Call& call, Body&& body) {
  call.each_tensor_arg([&](at::Tensor& tensor, const ArgumentName& name, bool may_be_out) {
    if (tensor.defined()) body(tensor, name, may_be_out);
  });
}

template <class Int, class Call>
Result<Int> infer(Call& call) {
  TensorChecker checker(call.op);
  each_tensor(call, [&](const at::Tensor& tensor, const ArgumentName& name, bool) {
    checker.check(tensor, name);
  });
  return {call.template layout<Int>(), call.dtype, checker.device()};
}

template <class Int>
at::Tensor allocate(const Result<Int>& result) {
  return at::symint::empty_strided<Int>(result.layout.sizes, result.layout.strides,
                                        result.options());
}

// This bypasses the dispatcher, which would add a twentieth to the cost of a call.
inline at::Tensor allocate_for_kernel(const Result<int64_t>& result) {
  const auto& [sizes, strides] = result.layout;
  if (result.device.is_cuda()) return cuda::allocate(sizes, strides, result.dtype, result.device);
  at::Tensor out = at::detail::empty_strided_cpu(sizes, strides, result.dtype);
  prefer_huge_pages(out);
  return out;
}

template <class Call>
at::Tensor evaluate_reference(Call& call) {
  return call.reference(infer<c10::SymInt>(call));
}

template <class Call>
at::Tensor evaluate_meta(Call& call) {
  return allocate(infer<c10::SymInt>(call));
}

// PyTorch for ROCm calls its GPUs CUDA devices, but the CUDA kernels are not built for them.
inline bool is_rocm() { return at::detail::getCUDAHooks().hasROCM(); }

template <class Call>
bool runs_kernel(const Call& call, at::Device device) {
  return call.has_kernel() && (device.is_cpu() || (device.is_cuda() && !is_rocm()));
}

template <class Call>
void run_kernel(Call& call, const at::Tensor& out) {
  if (out.numel() == 0) return;
  each_tensor(call, [](at::Tensor& tensor, const ArgumentName&, bool) {
    if (tensor.is_neg()) tensor = tensor.resolve_neg();
  });
  call.run(out);
}

template <class Call>
at::Tensor evaluate(Call& call, const Result<int64_t>& result) {
  if (runs_kernel(call, result.device)) {
    at::Tensor out = allocate_for_kernel(result);
    run_kernel(call, out);
    return out;
  }
  at::Tensor value = evaluate_reference(call);
  const bool has_layout = value.strides() == at::IntArrayRef(result.layout.strides);
  return has_layout ? value : allocate(result).copy_(value);
}

template <class Call>
at::Tensor evaluate(Call& call) {
  return evaluate(call, infer<int64_t>(call));
}

template <class Int>
void check_out(const char* op, const char* name, const at::Tensor& out, const Result<Int>& result) {
  TensorChecker(op).check(out, {name});
  TORCH_CHECK(at::symint::sizes<Int>(out) == result.layout.shape(), op, ": ", name, " has shape ",
              out.sym_sizes(), ", but the result has shape ", result.layout.shape());
  TORCH_CHECK(out.scalar_type() == result.dtype, op, ": ", name, " has type ", out.scalar_type(),
              ", but the result has type ", result.dtype);
  TORCH_CHECK(out.device() == result.device, op, ": ", name, " is on device ", out.device(),
              ", but the result is on ", result.device);
}

// Writes the result into `out`, through a temporary if the kernel cannot safely write there.
template <class Call>
void evaluate_into(Call& call, const at::Tensor& out, const char* name) {
  const Result<int64_t> result = infer<int64_t>(call);
  check_out(call.op, name, out, result);
  bool writes_directly = runs_kernel(call, result.device) && !out.is_neg();
  if (result.device.is_cpu() || result.device.is_cuda()) {
    TORCH_CHECK(has_distinct_elements(out), call.op, ": the elements of ", name,
                " may overlap one another: it has shape ", out.sizes(), " and strides ",
                out.strides());
    each_tensor(call, [&](const at::Tensor& tensor, const ArgumentName& input, bool may_be_out) {
      const Overlap overlap = overlap_of(out, tensor);
      TORCH_CHECK(overlap != Overlap::kCertain, call.op, ": ", name, " overlaps ", input,
                  " in memory without being the same view; clone one of them");
      writes_directly &= overlap == Overlap::kNone || (overlap == Overlap::kSame && may_be_out);
    });
  }
  // The new version tells autograd of the write. For an inference tensor outside inference mode it
  // throws, before anything is written.
  out.unsafeGetTensorImpl()->bump_version();
  if (!writes_directly) return void(out.copy_(evaluate(call, result)));
  out.mutable_data_ptr();  // ends any copy-on-write sharing
  run_kernel(call, out);
}

}  // namespace ne
