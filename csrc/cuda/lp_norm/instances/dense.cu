// The two kernels for dense tensors of odd sizes, in each type.
#include "cuda/lp_norm/shared_tile_kernel.cuh"
#include "cuda/lp_norm/unaligned_nchw_kernel.cuh"

namespace ne::cuda {

Kernel<SharedTileArgs> shared_tile_kernel_for(DType dtype) {
  if (dtype == DType::kFloat32) return handle_of(shared_tile_kernel<float>);
  if (dtype == DType::kFloat16) return handle_of(shared_tile_kernel<__half>);
  return handle_of(shared_tile_kernel<__nv_bfloat16>);
}

Kernel<UnalignedNchwArgs> unaligned_nchw_kernel_for(DType dtype) {
  if (dtype == DType::kFloat32) return handle_of(unaligned_nchw_kernel<float>);
  if (dtype == DType::kFloat16) return handle_of(unaligned_nchw_kernel<__half>);
  return handle_of(unaligned_nchw_kernel<__nv_bfloat16>);
}

}  // namespace ne::cuda
