// The kernels of layer and RMS norm.
#include "cuda/moments/row_kernels.cuh"

namespace ne::cuda {

template <class Real, int kWidth, bool kIsChunked>
static Kernel<RowArgs> kernel_for(bool is_backward) {
  return handle_of(is_backward ? row_gradient_kernel<Real, kWidth, kIsChunked>
                               : row_norm_kernel<Real, kWidth, kIsChunked>);
}

// The chunked kernels take short rows too, but read them several times.
Kernel<RowArgs> row_kernel_for(bool is_backward, const RowTiling& tiling, bool in_double) {
  if (in_double) return kernel_for<double, 1, true>(is_backward);
  if (tiling.chunks > 1) {
    return tiling.width == 1 ? kernel_for<float, 1, true>(is_backward)
                             : kernel_for<float, 4, true>(is_backward);
  }
  if (tiling.width == 1) return kernel_for<float, 1, false>(is_backward);
  return tiling.width == 4 ? kernel_for<float, 4, false>(is_backward)
                           : kernel_for<float, 8, false>(is_backward);
}

}  // namespace ne::cuda
