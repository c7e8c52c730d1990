// The direct kernel (see common/direct.h) computes activation(x * scale + bias + addend), or adds
// the addend last. x and the addend have the output's type. The scale and the bias share their
// strides and their type, which is the output's or float32.
#pragma once

#include "cuda/elementwise/elementwise.h"

namespace ne::cuda {

// An upsampled map is seen as channels, two places within a block, and two places among blocks.
constexpr int kUpsampledRank = 5;

template <int Width, int Rank>
struct DirectFormat : Format<float, Width, false> {
  static constexpr int kRank = Rank;
  // This many activations, from the identity on, have a kernel. Upsampled maps meet few.
  static constexpr int kActivations =
      Rank > kVectorRank ? int(ActivationKind::kRelu) + 1 : int(ActivationKind::kPower);
};

// As SourceArgs, without what the kernel is compiled for. An operand that is absent has no data.
template <class F>
struct DirectOperand {
  char* data;
  uint32_t jumps[F::kRank];
};

template <class F>
struct DirectArgs {
  uint32_t size;
  Divider below[F::kRank - 1];
  bool has_splats, adds_last;
  DirectOperand<F> x, scale, addend, out;
  const char* bias;
  uint32_t scale_bits, bias_bits;  // These stand in for a scale or a bias that has no data.
  float parameters[2];             // the activation's
};

template <class F>
struct DirectVariant {
  static Kernel<DirectArgs<F>> kernel(DType dtype, DType scale_dtype, ActivationKind activation);
};

}  // namespace ne::cuda
