// Launches the convolution kernels.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "backends/cuda.h"
#include "backends/cuda_limits.h"
#include "cuda/convolution/convolution.h"

namespace ne::cuda {
namespace {

ConvolutionDevice convolution_device(at::Device device) {
  const DeviceLimits& limits = limits_of(device.index());
  return {limits.architecture, limits.multiprocessors, limits.cluster_blocks};
}

}  // namespace

int architecture_of(at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  return limits_of(device.index()).architecture;
}

Convolved try_to_run(const ConvolutionPlan& plan, bool leaves_sums,
                     std::optional<int64_t> tiling_index, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const ConvolutionDevice gpu = convolution_device(device);
  std::optional<ConvolutionTiling> tiling;
  if (tiling_index) {
    const auto all = plan.is_depthwise ? depthwise_tilings(plan) : dense_tilings(plan, gpu);
    if (size_t(*tiling_index) < all.size()) tiling = all[*tiling_index];
  } else {
    tiling = plan.is_depthwise ? choose_depthwise(plan, gpu) : choose_dense(plan, gpu);
  }
  if (!tiling) return {};
  std::optional<at::Tensor> sums;
  if (plan.is_depthwise) {
    DepthwiseArgs args = depthwise_args(plan, *tiling, gpu);
    if (const int64_t parts = args.parts; leaves_sums) {
      sums = allocate({plan.samples, parts, plan.channels},
                      {parts * plan.channels, plan.channels, 1}, at::kFloat, device);
      args.sums = sums->data_ptr<float>();
    }
    C10_CUDA_CHECK(launch_depthwise(args, *tiling, current_stream(device)));
  } else {
    C10_CUDA_CHECK(launch_convolution(plan, *tiling, gpu, current_stream(device)));
  }
  return {{tiling->variant, tiling->splits, tiling->group}, sums};
}

std::optional<at::Tensor> sum_taps(const ConvolutionPlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const ConvolutionDevice gpu = convolution_device(device);
  const std::optional<ConvolutionTiling> tiling = choose_tap_sums(plan, gpu);
  if (!tiling) return std::nullopt;
  DepthwiseArgs args = depthwise_args(plan, *tiling, gpu);
  const int64_t length = int64_t{plan.channels} * (plan.down.size * plan.across.size + 1);
  at::Tensor sums = allocate({args.parts, length}, {length, 1}, at::kFloat, device);
  args.sums = sums.data_ptr<float>();
  C10_CUDA_CHECK(launch_depthwise(args, *tiling, current_stream(device)));
  return sums;
}

void run(const SqueezePlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  C10_CUDA_CHECK(launch_squeeze(plan, current_stream(device)));
}

}  // namespace ne::cuda
