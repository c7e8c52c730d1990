// The kernels of batch norm in channels_last, in each tuned type.
#include "cuda/norms/pixel_kernels.cuh"

namespace ne::cuda {

template <class T, bool kJoins>
static Kernel<PixelArgs> kernel_for(ChannelPass pass) {
  if (pass == ChannelPass::kStatistics) return handle_of(pixel_moments_kernel<T>);
  if (pass == ChannelPass::kNormalize) return handle_of(pixel_norm_kernel<T, kJoins>);
  return handle_of(pass == ChannelPass::kInputGradient ? pixel_gradient_kernel<T, true, kJoins>
                                                       : pixel_gradient_kernel<T, false, kJoins>);
}

template <class T>
static Kernel<PixelArgs> kernel_for(ChannelPass pass, bool joins) {
  return joins ? kernel_for<T, true>(pass) : kernel_for<T, false>(pass);
}

Kernel<PixelArgs> pixel_kernel_for(DType dtype, ChannelPass pass, bool joins) {
  if (dtype == DType::kFloat32) return kernel_for<float>(pass, joins);
  return dtype == DType::kFloat16 ? kernel_for<__half>(pass, joins)
                                  : kernel_for<__nv_bfloat16>(pass, joins);
}

}  // namespace ne::cuda
