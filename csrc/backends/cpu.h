// Runs plans on the CPU with the same instruction set as ATen. The environment variable
// ATEN_CPU_CAPABILITY can lower it.
#pragma once

#include <ATen/Version.h>
#include <ATen/ops/zeros.h>

#include "backends/partial_sums.h"
#include "cpu/kernels.h"
#include "cpu/tuning.h"

namespace ne::cpu {

// "DEFAULT", "AVX2" or "AVX512".
inline std::string_view instruction_set() {
  static const std::string atens = at::get_cpu_capability();
  return atens == std::string_view("AVX2") || atens == std::string_view("AVX512")
             ? std::string_view(atens)
             : "DEFAULT";
}

template <class... Arguments>
void run(const Arguments&... arguments) {
#ifdef __x86_64__
  if (instruction_set() == "AVX512") return AVX512::run(arguments...);
  if (instruction_set() == "AVX2") return AVX2::run(arguments...);
#endif
  return DEFAULT::run(arguments...);
}

template <class Plan>
PartialSums run_backward(const Plan& plan) {
  PartialSums sums(plan.outputs.size());
  const auto allocate = [&](GradOutputId id, const PerDim& sizes, int64_t parts) {
    sums[id] = at::zeros(partial_shape(sizes, plan.geometry.rank, parts), at::kDouble);
    return sums[id].data_ptr<double>();
  };
  run(plan, AllocateSums(allocate));
  return sums;
}

// Returns partial sums of shape [parts, plan.parameter_grads, plan.length], if there are any. The
// parts depend on the shape alone, so the sums do not depend on the number of threads.
inline at::Tensor run_rows(const RowNormPlan& plan) {
  const int64_t rows_in_part = std::max<int64_t>(tuning::kPiece / plan.length, 16);
  const int64_t parts = std::min(ceil_div(plan.rows, rows_in_part), tuning::kMostParts);
  at::Tensor partials;
  if (plan.parameter_grads > 0)
    partials = at::zeros({parts, plan.parameter_grads, plan.length}, at::kDouble);
  run(plan, parts, partials.defined() ? partials.data_ptr<double>() : nullptr);
  return partials;
}

}  // namespace ne::cpu
