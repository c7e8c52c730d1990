#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "backends/cuda.h"
#include "cuda/kernels.h"
#include "cuda/norm/shared_tile_args.h"
#include "cuda/norm/unaligned_nchw_args.h"

namespace ne::cuda {
namespace {

// The plan's terms [first, end), after those of `part`, with only the operands that they use.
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

// The running fold stays in the arithmetic's type, so the result is still rounded once.
void launch_in_parts(const ElementwisePlan& plan, const at::Tensor& out, cudaStream_t stream) {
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

// `width` is that of the vectors which the usual kernel would read.
bool launch_if_dense(const NormalizePlan& plan, int width, bool has_clusters, cudaStream_t stream) {
  const auto launches = [&](const auto& launch) {
    if (launch) C10_CUDA_CHECK(launch_dense(*launch, stream));
    return launch.has_value();
  };
  if (width * size_of(plan.dtype()) == 16) return false;
  const std::optional<DenseNorm> norm = as_dense(plan);
  if (!norm) return false;
  if (launches(tile_joined_rows(*norm, has_clusters))) return true;
  return width == 1 && (launches(tile_windows(*norm, has_clusters)) ||
                        launches(tile_in_shared_memory(*norm, has_clusters)));
}

}  // namespace

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                    at::Device device) {
  return at::detail::empty_strided_cuda(sizes, strides, dtype, device);
}

void run(ElementwisePlan plan, const at::Tensor& out) {
  rewrite_terms(plan);
  const c10::cuda::CUDAGuard guard(out.device());
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(out.get_device());
  if (plan.terms.size() > kMaxTermsPerLaunch) return launch_in_parts(plan, out, stream);
  C10_CUDA_CHECK(launch_elementwise(plan, stream));
}

void run(const NormalizePlan& plan, const at::Tensor& out) {
  const c10::cuda::CUDAGuard guard(out.device());
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(out.get_device());
  bool has_clusters = false;
  C10_CUDA_CHECK(query_clusters(has_clusters));
  const RegisterTiling tiling = tile_in_registers(plan, has_clusters);
  if (tiling.path == NormalizePath::kTuned &&
      launch_if_dense(plan, tiling.width, has_clusters, stream))
    return;
  const auto launch = [&](NormalizePass pass, void* sums) {
    C10_CUDA_CHECK(launch_register_tile(plan, tiling, pass, sums, stream));
  };
  if (tiling.one_pass) return launch(NormalizePass::kWhole, nullptr);

  const at::ScalarType real = plan.dtype() == DType::kFloat64 ? at::kDouble : at::kFloat;
  const at::Tensor sums = at::empty({tiling.splits, plan.kept.numel()}, out.options().dtype(real));
  launch(NormalizePass::kPartialSums, sums.data_ptr());
  launch(NormalizePass::kApply, at::sum(sums, 0, /*keepdim=*/false, real).data_ptr());
}

}  // namespace ne::cuda
