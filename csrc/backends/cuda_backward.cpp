#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "backends/cuda.h"
#include "cuda/kernels.h"

namespace ne::cuda {
namespace {

template <class Plan>
std::optional<PartialSums> run_gradient(Plan plan, const at::Tensor& grad) {
  const c10::cuda::CUDAGuard guard(grad.device());
  const auto options = grad.options().dtype(plan.in_double ? at::kDouble : at::kFloat);
  Geometry& geometry = plan.geometry;
  const int dim = dim_to_walk(plan);
  PartialSums partials(plan.sinks.size());

  // A gradient that is summed only over other dimensions is written out in full.
  for (size_t i = 0; i < plan.sinks.size(); ++i) {
    const Sink& sink = plan.sinks[i];
    if (!plan.is_summed(sink) || plan.sums_along(sink, dim)) continue;
    partials[i] = at::empty(partial_shape(geometry.sizes, geometry.rank), options);
    if (sink.width != TermPlan::kFullWidth) partials[i].zero_();
    geometry.operands[sink.operand] =
        geometry.dense_operand(partials[i].data_ptr(), plan.in_double);
  }
  const std::optional<Walk> walk = plan_walk(plan, dim);
  if (!walk) return std::nullopt;

  at::Tensor sums;
  if (walk->slot_count > 0) {
    PerDim sizes = geometry.sizes;
    sizes[dim] = walk->partials();
    sums = at::empty(partial_shape(sizes, geometry.rank, walk->slot_count), options);
  }
  C10_CUDA_CHECK(launch_gradient(plan, *walk, sums.defined() ? sums.data_ptr() : nullptr,
                                 c10::cuda::getCurrentCUDAStream()));
  for (size_t i = 0; i < plan.sinks.size(); ++i) {
    if (walk->slots[i] >= 0) partials[i] = sums.narrow(0, walk->slots[i], 1);
  }
  return partials;
}

}  // namespace

std::optional<PartialSums> run(const ElementwiseGradientPlan& plan, const at::Tensor& grad) {
  return run_gradient(plan, grad);
}

std::optional<PartialSums> run(const NormalizeGradientPlan& plan, const at::Tensor& grad) {
  return run_gradient(plan, grad);
}

}  // namespace ne::cuda
