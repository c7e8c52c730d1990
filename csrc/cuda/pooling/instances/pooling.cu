// The pooling kernels, in each tuned type.
#include "cuda/pooling/map_mean_kernel.cuh"
#include "cuda/pooling/window_kernels.cuh"

namespace ne::cuda {

template <class T>
static Kernel<WindowPoolArgs> kernel_for(const WindowPoolPlan& plan) {
  if (plan.is_backward) {
    return handle_of(plan.is_max ? window_gradient_kernel<T, true>
                                 : window_gradient_kernel<T, false>);
  }
  if (plan.winners != nullptr) return handle_of(window_pool_kernel<T, true, true>);
  return handle_of(plan.is_max ? window_pool_kernel<T, true> : window_pool_kernel<T, false>);
}

Kernel<WindowPoolArgs> window_pool_kernel_for(const WindowPoolPlan& plan) {
  if (plan.dtype == DType::kFloat32) return kernel_for<float>(plan);
  return plan.dtype == DType::kFloat16 ? kernel_for<__half>(plan) : kernel_for<__nv_bfloat16>(plan);
}

Kernel<MapMeanArgs> map_mean_kernel_for(DType dtype) {
  if (dtype == DType::kFloat32) return handle_of(map_mean_kernel<float>);
  if (dtype == DType::kFloat16) return handle_of(map_mean_kernel<__half>);
  return handle_of(map_mean_kernel<__nv_bfloat16>);
}

}  // namespace ne::cuda
