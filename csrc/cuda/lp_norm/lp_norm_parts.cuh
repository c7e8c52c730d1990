// Helpers that the three Lp norm kernels share.
#pragma once

#include "cuda/common/packet.cuh"
#include "cuda/lp_norm/dense_lp_norm.h"

namespace ne::cuda {

// The block copies the weights of `count` channels, as floats.
template <class T>
NE_INLINE void copy_weights(float* to, const DenseLpNorm& norm, int first_channel, int count) {
#pragma unroll 1
  for (int c = threadIdx.x; c < count; c += blockDim.x) {
    const int at = (first_channel + c) * norm.weight_step;
    to[c] = norm.weight == nullptr   ? norm.weight_number
            : norm.weight_has_x_type ? widen(static_cast<const T*>(norm.weight)[at])
                                     : static_cast<const float*>(norm.weight)[at];
  }
}

NE_INLINE float* shared_floats(int at) {
  extern __shared__ float4 shared_vectors[];
  return reinterpret_cast<float*>(shared_vectors) + at;
}

}  // namespace ne::cuda
