// What evaluate.h does, for a Norm. That has checked its own tensors, may return the sum beside the
// result, and may update running statistics.
#pragma once

#include "dispatch/evaluate.h"
#include "norms/norms.h"

namespace ne {

inline Norm::Results evaluate_reference(Norm& call) { return call.reference(); }

inline Norm::Results evaluate_meta(Norm& call) {
  const auto empty = [&](Layout<c10::SymInt> layout, at::ScalarType dtype) {
    return allocate<c10::SymInt>({std::move(layout), dtype, call.device});
  };
  const bool has_sum = call.is_by_rows() && call.residual.defined();
  return {empty(call.out_layout<c10::SymInt>(), call.out_dtype),
          has_sum ? empty(call.sum_layout<c10::SymInt>(), call.dtype) : at::Tensor()};
}

inline Norm::Results evaluate(Norm& call) {
  const auto is_negated = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_neg();
  };
  if (runs_kernel(call, call.device) && call.x.numel() > 0 && !is_negated(call.running_mean) &&
      !is_negated(call.running_var))
    return call.run();
  Norm::Results results = call.reference();
  results.out = allocate<int64_t>({call.out_layout<int64_t>(), call.out_dtype, call.device})
                    .copy_(results.out);
  return results;
}

}  // namespace ne
