// The forward kernels of batch and group norm, and the kernel between the passes.
#include "cuda/norms/channel_forward.cuh"
#include "cuda/norms/group_kernel.cuh"

namespace ne::cuda {

template <class Real, int kWidth>
static Kernel<ColumnArgs> kernel_for(ChannelPass pass) {
  return handle_of(pass == ChannelPass::kStatistics ? moments_kernel<Real, kWidth>
                                                    : channel_norm_kernel<Real, kWidth>);
}

Kernel<ColumnArgs> forward_column_kernel(ChannelPass pass, int width, bool in_double) {
  if (in_double) return kernel_for<double, 1>(pass);
  if (width == 1) return kernel_for<float, 1>(pass);
  return width == 4 ? kernel_for<float, 4>(pass) : kernel_for<float, 8>(pass);
}

Kernel<GroupArgs> group_kernel_for(ChannelPass pass, bool in_double) {
  if (pass == ChannelPass::kStatistics)
    return handle_of(in_double ? group_kernel<double, false> : group_kernel<float, false>);
  return handle_of(in_double ? group_kernel<double, true> : group_kernel<float, true>);
}

}  // namespace ne::cuda
