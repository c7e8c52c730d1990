// The scales and the biases of a thread's vector of channels.
#pragma once

#include "cuda/common/packet.cuh"
#include "cuda/common/scalar_lanes.cuh"

namespace ne::cuda {

// Scales or biases that lie side by side. Where none are read, their words get the fill bits.
struct ParameterVector {
  const char* data;  // may be null
  uint32_t fill_bits;
};

template <class Real, int kWidth>
struct ScaleAndBias {
  Real scale[kWidth], bias[kWidth];

  // Reads kCount elements of type P at an offset in bytes. A single one serves the whole vector.
  template <class P, int kCount = kWidth, class Offset>
  NE_INLINE void load(ParameterVector scales, ParameterVector biases, Offset offset,
                      bool wanted = true) {
    constexpr int kBytes = kCount * sizeof(P);
    Packet<kBytes> scale_bits, bias_bits;
    load_packet<kBytes>(scale_bits, scales.data + offset, wanted && scales.data != nullptr,
                        scales.fill_bits);
    load_packet<kBytes>(bias_bits, biases.data + offset, wanted && biases.data != nullptr,
                        biases.fill_bits);
    if constexpr (kCount == kWidth) {
      unpack<P>(scale, scale_bits), unpack<P>(bias, bias_bits);
    } else {
      static_assert(kCount == 1);
#pragma unroll
      for (int k = 0; k < kWidth; ++k)
        scale[k] = first_of<P, Real>(scale_bits), bias[k] = first_of<P, Real>(bias_bits);
    }
  }

  NE_INLINE Real apply(Real x, int k) const { return Lanes<Real>::fma(x, scale[k], bias[k]); }
};

}  // namespace ne::cuda
