#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "backends/cuda.h"
#include "backends/cuda_limits.h"
#include "cuda/elementwise/elementwise.h"
#include "cuda/lp_norm/lp_norm.h"

namespace ne::cuda {
namespace {

// Appends the plan's terms [first, end) to `part`, along with the operands that they use.
void append_terms(ElementwisePlan& part, const ElementwisePlan& plan, size_t first, size_t end) {
  for (size_t t = first; t < end; ++t) {
    TermPlan& term = part.terms.emplace_back(plan.terms[t]);
    for (Source* source : {&term.x, &term.scale, &term.bias, &term.weight}) {
      if (source->is_number()) continue;
      part.geometry.operands.push_back(plan.geometry.operands[source->operand]);
      source->operand = static_cast<int>(part.geometry.operands.size()) - 1;
    }
  }
}

// Runs a plan that has too many terms for one launch. Each launch passes its result to the next in
// float or double, so the output is still rounded only once.
void launch_in_parts(const ElementwisePlan& plan, const at::Tensor& out, Stream stream) {
  const Geometry& geometry = plan.geometry;
  const at::Tensor buffer =
      at::empty({geometry.numel()}, out.options().dtype(plan.in_double ? at::kDouble : at::kFloat));
  const Operand running = geometry.dense_operand(buffer.data_ptr(), plan.in_double);

  for (size_t first = 0; first < plan.terms.size();) {
    ElementwisePlan part;
    part.geometry = {geometry.rank, geometry.sizes, {running}, geometry.channel_dim};
    part.fold = plan.fold;
    part.in_double = plan.in_double;
    if (first > 0) {
      part.geometry.operands.push_back(running);
      part.terms.emplace_back().x.operand = 1;
    }
    const size_t end = std::min(first + kMaxTermsPerLaunch - part.terms.size(), plan.terms.size());
    append_terms(part, plan, first, end);
    if (end == plan.terms.size()) {
      part.geometry.operands[0] = plan.out();
      part.post_scale = plan.post_scale;
      part.activation = plan.activation;
    }
    C10_CUDA_CHECK(launch_elementwise(part, stream));
    first = end;
  }
}

}  // namespace

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                    at::Device device) {
  return at::detail::empty_strided_cuda(sizes, strides, dtype, device);
}

void run(ElementwisePlan plan, const at::Tensor& out) {
  rewrite_terms(plan);
  const c10::cuda::CUDAGuard guard(out.device());
  const Stream stream = current_stream(out.device());
  if (plan.terms.size() > kMaxTermsPerLaunch) return launch_in_parts(plan, out, stream);
  C10_CUDA_CHECK(launch_elementwise(plan, stream));
}

void run(const LpNormPlan& plan, const at::Tensor& out) {
  const c10::cuda::CUDAGuard guard(out.device());
  const Stream stream = current_stream(out.device());
  const int most_blocks = limits_of(out.get_device()).cluster_blocks;
  const RegisterTiling tiling = tile_in_registers(plan, most_blocks);
  if (const auto status = launch_if_dense(plan, tiling, most_blocks, stream)) {
    C10_CUDA_CHECK(*status);
    return;
  }
  const auto launch = [&](LpNormPass pass, void* sums) {
    C10_CUDA_CHECK(launch_register_tile(plan, tiling, pass, sums, stream));
  };
  if (tiling.one_pass) return launch(LpNormPass::kWhole, nullptr);

  const at::ScalarType real = plan.dtype() == DType::kFloat64 ? at::kDouble : at::kFloat;
  const at::Tensor sums = at::empty({tiling.splits, plan.kept.numel()}, out.options().dtype(real));
  launch(LpNormPass::kPartialSums, sums.data_ptr());
  launch(LpNormPass::kApply, at::sum(sums, 0, /*keepdim=*/false, real).data_ptr());
}

}  // namespace ne::cuda
