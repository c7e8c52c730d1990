// The kernels of layer and RMS norm.
#include "cuda/norms/row_kernels.cuh"

namespace ne::cuda {

template <class Real, int kWidth, bool kIsChunked>
static Kernel<RowArgs> kernel_for(const RowNormPlan& plan) {
  if (plan.grad.data != nullptr) {
    return handle_of(plan.subtracts_mean ? row_gradient_kernel<Real, kWidth, kIsChunked, true>
                                         : row_gradient_kernel<Real, kWidth, kIsChunked, false>);
  }
  return handle_of(plan.subtracts_mean ? row_norm_kernel<Real, kWidth, kIsChunked, true>
                                       : row_norm_kernel<Real, kWidth, kIsChunked, false>);
}

Kernel<RowArgs> row_kernel_for(const RowNormPlan& plan, const RowTiling& tiling) {
  if (plan.in_double) return kernel_for<double, 1, true>(plan);
  if (tiling.is_chunked)
    return tiling.width == 1 ? kernel_for<float, 1, true>(plan) : kernel_for<float, 4, true>(plan);
  if (tiling.width == 1) return kernel_for<float, 1, false>(plan);
  return tiling.width == 4 ? kernel_for<float, 4, false>(plan) : kernel_for<float, 8, false>(plan);
}

}  // namespace ne::cuda
