// Launches the passes of batch, group, layer and RMS norm, with room for their partial sums.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "backends/cuda.h"
#include "backends/cuda_limits.h"
#include "cuda/norms/norms.h"

namespace ne::cuda {

void run(const ChannelNormPlan& plan, ChannelPass pass, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const auto launch_tiled = [&](const auto& tiling, int64_t parts) {
    at::Tensor partials;
    if (plan.takes_sums(pass))
      partials = allocate({plan.cells() * parts, 2}, {2, 1}, at::kDouble, device);
    SumPair* const pairs =
        partials.defined() ? static_cast<SumPair*>(partials.data_ptr()) : nullptr;
    C10_CUDA_CHECK(launch_channel_pass(plan, pass, tiling, pairs, current_stream(device)));
  };
  const int multiprocessors = limits_of(device.index()).multiprocessors;
  if (const auto tiling = tile_by_pixels(plan, pass, multiprocessors))
    return launch_tiled(*tiling, tiling->splits);
  const ColumnTiling tiling = tile_by_columns(plan, pass, multiprocessors);
  launch_tiled(tiling, tiling.parts);
}

bool try_to_run(const ChannelNormPlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const auto status =
      launch_if_direct(plan, limits_of(device.index()).cluster_blocks, current_stream(device));
  C10_CUDA_CHECK(status.value_or(cudaSuccess));
  return status.has_value();
}

at::Tensor run(const RowNormPlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const Stream stream = current_stream(device);
  if (const auto status = launch_if_direct(plan, stream)) {
    C10_CUDA_CHECK(*status);
    return {};
  }
  const RowTiling tiling = tile_by_rows(plan, limits_of(device.index()).multiprocessors);
  at::Tensor partials;
  if (plan.parameter_grads > 0) {
    partials = allocate({tiling.blocks, plan.parameter_grads, plan.length},
                        {plan.parameter_grads * plan.length, plan.length, 1},
                        plan.in_double ? at::kDouble : at::kFloat, device);
  }
  C10_CUDA_CHECK(
      launch_row_norm(plan, tiling, partials.defined() ? partials.data_ptr() : nullptr, stream));
  return partials;
}

}  // namespace ne::cuda
