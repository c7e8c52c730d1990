// The arguments of the kernels in pixel_kernels.cuh.
#pragma once

#include "cuda/common/divider.h"
#include "cuda/norms/norms.h"

namespace ne::cuda {

// A matrix of pixels and channels. The pitch is in bytes.
struct PixelMap {
  char* data;
  uint32_t pitch;
};

struct PixelArgs {
  PixelTiling tiling;
  Divider by_across, by_tiles, by_pixels;
  PixelMap x, grad, result;  // The result is `out`, `dresidual` or `dx`.
  // The forward pass reads the residual here, the sums read the saved result, and the last pass
  // reads direct_dx.
  PixelMap other;
  // Its samples may lie anywhere. Each is `sample_jump` bytes from where the pitch would put it.
  PixelMap second_grad;
  int64_t sample_jump;
  ActivationOf<float> activation;
  bool ends_in_relu;
  const CellAffine<float>* affines;
  const CellSlope<float>* slopes;
  SumPair* partials;
};

// The kernels are compiled for these alone.
template <ActivationKind... kKinds>
struct KindList {
  static bool has(ActivationKind kind) { return ((kind == kKinds) || ...); }
};
using PixelActivations =
    KindList<ActivationKind::kIdentity, ActivationKind::kRelu, ActivationKind::kSilu,
             ActivationKind::kHardswish, ActivationKind::kLeakyRelu, ActivationKind::kRelu6,
             ActivationKind::kGelu>;

// Only a kernel that `joins` reads `other` and `second_grad`, and writes `dresidual`.
Kernel<PixelArgs> pixel_kernel_for(DType dtype, ChannelPass pass, bool joins);

}  // namespace ne::cuda
