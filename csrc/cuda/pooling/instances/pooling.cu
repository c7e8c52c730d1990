// The pooling kernels, in each tuned type.
#include "cuda/pooling/kernels.cuh"

namespace ne::cuda {

template <class T>
static Kernel<WindowPoolArgs> kernel_for(bool is_max) {
  return handle_of(is_max ? window_pool_kernel<T, true> : window_pool_kernel<T, false>);
}

Kernel<WindowPoolArgs> window_pool_kernel_for(DType dtype, bool is_max) {
  if (dtype == DType::kFloat32) return kernel_for<float>(is_max);
  return dtype == DType::kFloat16 ? kernel_for<__half>(is_max) : kernel_for<__nv_bfloat16>(is_max);
}

Kernel<MapMeanArgs> map_mean_kernel_for(DType dtype) {
  if (dtype == DType::kFloat32) return handle_of(map_mean_kernel<float>);
  if (dtype == DType::kFloat16) return handle_of(map_mean_kernel<__half>);
  return handle_of(map_mean_kernel<__nv_bfloat16>);
}

}  // namespace ne::cuda
