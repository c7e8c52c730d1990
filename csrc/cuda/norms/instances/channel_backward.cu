// The backward kernels of batch and group norm.
#include "cuda/norms/channel_backward.cuh"

namespace ne::cuda {

template <class Real, int kWidth>
static Kernel<ColumnArgs> kernel_for(ChannelPass pass) {
  return handle_of(pass == ChannelPass::kInputGradient
                       ? channel_gradient_kernel<Real, kWidth, true>
                       : channel_gradient_kernel<Real, kWidth, false>);
}

Kernel<ColumnArgs> backward_column_kernel(ChannelPass pass, int width, bool in_double) {
  if (in_double) return kernel_for<double, 1>(pass);
  if (width == 1) return kernel_for<float, 1>(pass);
  return width == 4 ? kernel_for<float, 4>(pass) : kernel_for<float, 8>(pass);
}

}  // namespace ne::cuda
