// The direct kernel gives each thread one vector, and has no loop or switch.
#pragma once

#include <utility>

#include "cuda/common/early_launch.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/elementwise/direct_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {

// P is the type of the scale and the bias.
template <class F, class T, class P, int kActivation>
__global__ void __launch_bounds__(tuning::kDirectThreads)
    direct_kernel(const __grid_constant__ DirectArgs<F> args) {
  constexpr int kWidth = F::kWidth;
  const uint32_t index = (blockIdx.x * tuning::kDirectThreads + threadIdx.x) * kWidth;
  if (index >= args.size) return;
  const auto offset_in = [&](const DirectOperand<F>& operand) {
    uint32_t bytes = index * operand.jumps[0];
#pragma unroll
    for (int d = 1; d < F::kRank; ++d) bytes += args.below[d - 1].divide(index) * operand.jumps[d];
    return bytes;
  };
  const ActivationOf<float> activation = {static_cast<ActivationKind>(kActivation),
                                          {args.parameters[0], args.parameters[1]}};
  Epilogue<OneActivation, TypedMaps<T, 1, kWidth>> epilogue = {
      {activation, activation.is_identity() || args.adds_last}};

  take_turn();
  Packet<kWidth * sizeof(T)> x;
  load_packet<kWidth * sizeof(T)>(x, args.x.data + offset_in(args.x), true);
  epilogue.load(0, args.addend.data + offset_in(args.addend), args.addend.data != nullptr);
  ScaleAndBias<float, kWidth> affine;
  const ParameterVector scales = {args.scale.data, args.scale_bits},
                        biases = {args.bias, args.bias_bits};
  const uint32_t offset = offset_in(args.scale);
  if (kWidth > 1 && args.has_splats) {
    affine.template load<P, 1>(scales, biases, offset);
  } else {
    affine.template load<P>(scales, biases, offset);
  }

  float values[1][kWidth];
  unpack<T>(values[0], x);
  epilogue.apply_and_store(
      values, affine, [&](int) { return args.out.data + offset_in(args.out); }, 1);
}

template <class F, class T, int... kActivations>
Kernel<DirectArgs<F>> direct_kernel_among(std::integer_sequence<int, kActivations...>,
                                          DType scale_dtype, ActivationKind activation) {
  const Kernel<DirectArgs<F>> kernels[][2] = {
      {handle_of(direct_kernel<F, T, T, kActivations>),
       handle_of(direct_kernel<F, T, float, kActivations>)}...};
  return kernels[static_cast<int>(activation)][scale_dtype == DType::kFloat32];
}

// In five dimensions, a vector has 16 bytes.
template <class F>
Kernel<DirectArgs<F>> DirectVariant<F>::kernel(DType dtype, DType scale_dtype,
                                               ActivationKind activation) {
  constexpr auto kAll = std::make_integer_sequence<int, F::kActivations>();
  if constexpr (F::kRank == kVectorRank || F::kWidth == 8) {
    if (dtype == DType::kFloat16)
      return direct_kernel_among<F, __half>(kAll, scale_dtype, activation);
    if (dtype == DType::kBFloat16)
      return direct_kernel_among<F, __nv_bfloat16>(kAll, scale_dtype, activation);
  }
  if constexpr (F::kWidth != 8) return direct_kernel_among<F, float>(kAll, scale_dtype, activation);
  return {};
}

}  // namespace ne::cuda
