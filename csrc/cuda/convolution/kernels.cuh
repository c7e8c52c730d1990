// Lists the convolution kernels of one type.
#pragma once

#include <iterator>
#include <utility>

#include "cuda/convolution/depthwise_gradient_kernels.cuh"
#include "cuda/convolution/depthwise_kernel.cuh"
#include "cuda/convolution/direct_kernel.cuh"
#include "cuda/convolution/resident_kernel.cuh"
#include "cuda/convolution/squeeze_kernel.cuh"
#include "cuda/convolution/staged_kernel.cuh"

namespace ne::cuda {

template <DType kType>
using ElementOf =
    std::conditional_t<kType == DType::kFloat32, float,
                       std::conditional_t<kType == DType::kFloat16, __half, __nv_bfloat16>>;

template <class T, int kVariant>
__global__ void __launch_bounds__(tuning::convolution::kDenseVariants[kVariant].most_threads(),
                                  tuning::convolution::kDenseVariants[kVariant].blocks)
    dense_kernel(const __grid_constant__ DenseArgs args) {
  using namespace tuning::convolution;
  constexpr DenseVariant v = kDenseVariants[kVariant];
  if constexpr (!has_dense_kernel<T>(v.loader == Loader::kStaged)) {
    __trap();
  } else if constexpr (v.loader == Loader::kDirect) {
    convolve_directly<T, v.tall, v.wide, v.ahead>(args);
  } else if constexpr (v.loader == Loader::kStaged) {
    convolve_in_stages<T, v.tall, v.wide, v.ahead, v.warps_down, v.warps_across>(args);
  } else {
    convolve_with_resident_filters<T, v.tall, v.wide, v.warps_down, v.loader == Loader::kGathering>(
        args);
  }
}

template <class T, size_t... kVariants>
Kernel<DenseArgs> dense_kernel_among(std::index_sequence<kVariants...>, int variant) {
  const Kernel<DenseArgs> kernels[] = {handle_of(dense_kernel<T, kVariants>)...};
  return kernels[variant];
}

template <DType kType>
Kernel<DenseArgs> ConvolutionKernels<kType>::dense(int variant) {
  constexpr size_t kCount = std::size(tuning::convolution::kDenseVariants);
  return dense_kernel_among<ElementOf<kType>>(std::make_index_sequence<kCount>(), variant);
}

template <class T, int kSize, int kStride>
Kernel<DepthwiseArgs> depthwise_kernel_for(int form) {
  using namespace tuning::convolution;
  if (form == kPhases) return handle_of(depthwise_phases_kernel<T, kSize>);
  if (form == kTapSums) return handle_of(depthwise_tap_sums_kernel<T, kSize, kStride>);
  if constexpr (has_depthwise_form(kSize, kStride, kWide)) {
    if (form == kWide) return handle_of(depthwise_kernel<T, kSize, kStride, kWide>);
  }
  if constexpr (has_depthwise_form(kSize, kStride, kWalking)) {
    if (form == kWalking) return handle_of(depthwise_kernel<T, kSize, kStride, kWalking>);
  }
  return handle_of(depthwise_kernel<T, kSize, kStride, kNarrow>);
}

template <DType kType>
Kernel<DepthwiseArgs> ConvolutionKernels<kType>::depthwise(int size, int stride, int form) {
  using T = ElementOf<kType>;
  if (size == 3)
    return stride == 1 ? depthwise_kernel_for<T, 3, 1>(form) : depthwise_kernel_for<T, 3, 2>(form);
  if (size == 5)
    return stride == 1 ? depthwise_kernel_for<T, 5, 1>(form) : depthwise_kernel_for<T, 5, 2>(form);
  return stride == 1 ? depthwise_kernel_for<T, 7, 1>(form) : depthwise_kernel_for<T, 7, 2>(form);
}

template <DType kType>
Kernel<SqueezeArgs> ConvolutionKernels<kType>::squeeze() {
  return handle_of(squeeze_kernel<ElementOf<kType>>);
}

}  // namespace ne::cuda
