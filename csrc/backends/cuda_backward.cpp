#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "backends/cuda.h"
#include "backends/cuda_limits.h"
#include "cuda/backward/backward.h"

namespace ne::cuda {
namespace {

template <class Plan>
std::optional<PartialSums> run_gradient(Plan plan, const at::Tensor& grad) {
  const c10::cuda::CUDAGuard guard(grad.device());
  const auto options = grad.options().dtype(plan.in_double ? at::kDouble : at::kFloat);
  Geometry& geometry = plan.geometry;
  const int dim = dim_to_walk(plan);
  PartialSums partials(plan.outputs.size());

  // The kernel sums only along `dim`. A gradient that is summed only over other dimensions is
  // written out in full, for the caller to add up.
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    const GradOutput& output = plan.outputs[i];
    if (!plan.is_summed(output) || plan.sums_along(output, dim)) continue;
    partials[i] = at::empty(partial_shape(geometry.sizes, geometry.rank), options);
    if (output.width != TermPlan::kFullWidth) partials[i].zero_();
    geometry.operands[output.operand] =
        geometry.dense_operand(partials[i].data_ptr(), plan.in_double);
  }
  const std::optional<Walk> walk = plan_walk(plan, dim);
  if (!walk) return std::nullopt;

  at::Tensor sums;
  if (walk->accumulator_count > 0) {
    PerDim sizes = geometry.sizes;
    sizes[dim] = walk->partials();
    sums = at::empty(partial_shape(sizes, geometry.rank, walk->accumulator_count), options);
  }
  C10_CUDA_CHECK(launch_gradient(plan, *walk, sums.defined() ? sums.data_ptr() : nullptr,
                                 current_stream(grad.device())));
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    if (walk->accumulators[i] >= 0) partials[i] = sums.narrow(0, walk->accumulators[i], 1);
  }
  return partials;
}

}  // namespace

std::optional<PartialSums> run(const ElementwiseGradientPlan& plan, const at::Tensor& grad) {
  return run_gradient(plan, grad);
}

std::optional<PartialSums> run(const LpNormGradientPlan& plan, const at::Tensor& grad) {
  return run_gradient(plan, grad);
}

}  // namespace ne::cuda
