// Launches the pooling kernels.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "backends/cuda.h"
#include "backends/cuda_limits.h"
#include "cuda/pooling/pooling.h"

namespace ne::cuda {

void run(const WindowPoolPlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  C10_CUDA_CHECK(launch_window_pool(plan, current_stream(device)));
}

bool try_to_run(const MapMeanPlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const DeviceLimits& limits = limits_of(device.index());
  const auto status =
      launch_map_mean(plan, limits.multiprocessors, limits.cluster_blocks, current_stream(device));
  C10_CUDA_CHECK(status.value_or(cudaSuccess));
  return status.has_value();
}

}  // namespace ne::cuda
