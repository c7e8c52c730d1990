// The direct kernel gives each thread one vector, and has no loop or switch.
#pragma once

#include <utility>

#include "cuda/common/packet.cuh"
#include "cuda/common/scalar_lanes.cuh"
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

  Packet<kWidth * sizeof(T)> x, addend;
  load_packet<kWidth * sizeof(T)>(x, args.x.data + offset_in(args.x), true);
  load_packet<kWidth * sizeof(T)>(addend, args.addend.data + offset_in(args.addend),
                                  args.addend.data != nullptr, kNegativeZeros<T>);
  const uint32_t offset = offset_in(args.scale);
  const auto read_scale_and_bias = [&](auto count, auto& scales, auto& biases) {
    constexpr int kBytes = count.value * sizeof(P);
    Packet<kBytes> scale, bias;
    load_packet<kBytes>(scale, args.scale.data + offset, args.scale.data != nullptr,
                        args.scale_bits);
    load_packet<kBytes>(bias, args.bias + offset, args.bias != nullptr, args.bias_bits);
    unpack<P>(scales, scale), unpack<P>(biases, bias);
  };
  float scales[kWidth], biases[kWidth];
  if (kWidth > 1 && args.has_splats) {
    float scale[1], bias[1];
    read_scale_and_bias(std::integral_constant<int, 1>{}, scale, bias);
    each_element<1, kWidth>([&](int, int k) { scales[k] = scale[0], biases[k] = bias[0]; });
  } else {
    read_scale_and_bias(std::integral_constant<int, kWidth>{}, scales, biases);
  }

  float values[kWidth], addends[kWidth];
  unpack<T>(values, x), unpack<T>(addends, addend);
  const ActivationOf<float> activation = {static_cast<ActivationKind>(kActivation),
                                          {args.parameters[0], args.parameters[1]}};
  const bool adds_last = activation.is_identity() || args.adds_last;
#pragma unroll
  for (int k = 0; k < kWidth; ++k) {
    float& value = values[k] = fmaf(values[k], scales[k], biases[k]);
    if (!adds_last) value += addends[k];
    visit_activation<float>(activation, [&](auto f) { value = f(value); });
    if (adds_last) value += addends[k];
  }
  store_vector<T>(args.out.data + offset_in(args.out), values, true);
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
