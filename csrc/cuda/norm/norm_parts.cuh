// What the normalisation kernels share.
#pragma once

#include "cuda/common/packet.cuh"
#include "cuda/norm/cluster_exchange.cuh"
#include "cuda/norm/dense_norm.h"

namespace ne::cuda {

template <class Real>
NE_INLINE Real column_total(const Real* first, int rows, int pitch) {
  Real total = 0;
#pragma unroll 4
  for (int row = 0; row < rows; ++row) total += first[row * pitch];
  return total;
}

// The block copies the weights of `count` channels, as floats.
template <class T>
NE_INLINE void copy_weights(float* to, const DenseNorm& norm, int first_channel, int count) {
#pragma unroll 1
  for (int c = threadIdx.x; c < count; c += blockDim.x) {
    const int at = (first_channel + c) * norm.weight_step;
    to[c] = norm.weight == nullptr   ? norm.weight_number
            : norm.weight_has_x_type ? widen(static_cast<const T*>(norm.weight)[at])
                                     : static_cast<const float*>(norm.weight)[at];
  }
}

// `kernel_of` takes the element type's tag.
template <class Args, class KernelOf>
cudaError_t launch_typed(const DenseNormLaunch<Args>& launch, KernelOf kernel_of,
                         cudaStream_t stream) {
  const DType dtype = launch.args.norm.dtype;
  const auto kernel = dtype == DType::kFloat32   ? kernel_of(TypeTag<float>{})
                      : dtype == DType::kFloat16 ? kernel_of(TypeTag<__half>{})
                                                 : kernel_of(TypeTag<__nv_bfloat16>{});
  if (launch.shared_bytes > most_shared_bytes(/*has_clusters=*/false)) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         most_shared_bytes(/*has_clusters=*/true));
  }
  return launch_in_clusters(kernel, launch.args, launch.blocks, launch.threads, launch.shared_bytes,
                            launch.args.splits, stream);
}

}  // namespace ne::cuda
