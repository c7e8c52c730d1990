// A block finishes one sample's means from their partial sums. Each warp then applies one filter.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/convolution/convolution.h"
#include "cuda/convolution/epilogue.cuh"
#include "cuda/convolution/tuning.h"

namespace ne::cuda {

template <class T>
__global__ void __launch_bounds__(tuning::convolution::kSqueezeThreads, 1)
    squeeze_kernel(const __grid_constant__ SqueezeArgs args) {
  using tuning::convolution::kSqueezeLoads, tuning::convolution::kSqueezeThreads;
  constexpr int kWidth = 16 / sizeof(T), kStep = kWarp * kWidth;
  extern __shared__ float4 of_teams[];
  const SqueezePlan& plan = args.plan;
  const int32_t sample = args.by_columns.divide(blockIdx.x), vectors = plan.channels / 4;
  const int32_t filter =
      (blockIdx.x - sample * args.columns) * (kSqueezeThreads / kWarp) + threadIdx.x / kWarp;
  const T* const row =
      reinterpret_cast<const T*>(plan.weight) + int64_t{min(filter, plan.filters - 1)} * plan.channels;
  int32_t channel = threadIdx.x % kWarp * kWidth;
  Packet<16> weights[kSqueezeLoads];
  const auto load_weights = [&] {
#pragma unroll
    for (int i = 0, at = channel; i < kSqueezeLoads; ++i, at += kStep)
      load_packet<16>(weights[i], reinterpret_cast<const char*>(row + at), at < plan.channels);
  };
  ConvolutionEpilogue<T, 1, 1> epilogue(plan.epilogue, plan.filters);
  if (!plan.weights_are_settled) await_previous_kernel();
  load_weights();
  epilogue.load_parameters(filter);

  take_turn();
  for (int32_t task = threadIdx.x; task < int32_t(args.teams) * vectors; task += kSqueezeThreads) {
    const float4* const sums =
        reinterpret_cast<const float4*>(plan.sums) + int64_t{sample} * plan.parts * vectors;
    float4 total = {};
#pragma unroll 8
    for (int32_t i = task; i < plan.parts * vectors; i += args.teams * vectors) {
      const float4 part = sums[i];
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    of_teams[task] = total;
  }
  __syncthreads();
  float* const totals = reinterpret_cast<float*>(of_teams);
  if (args.teams > 1) {
    for (int32_t i = threadIdx.x; i < plan.channels; i += kSqueezeThreads)
      totals[i] = column_total(totals + i, args.teams, plan.channels);
    __syncthreads();
  }

  float product[1][1] = {};
  while (true) {
#pragma unroll
    for (int i = 0; i < kSqueezeLoads; ++i, channel += kStep) {
      float values[kWidth];
      unpack<T>(values, weights[i]);
#pragma unroll
      for (int k = 0; k < kWidth && channel < plan.channels; k += 4) {
        const float4 x = of_teams[(channel + k) / 4];
        product[0][0] += x.x * values[k] + x.y * values[k + 1] + x.z * values[k + 2] + x.w * values[k + 3];
      }
    }
    if (channel >= plan.channels) break;
    load_weights();
  }
  product[0][0] = sum_in_warp(product[0][0], kWarp) * plan.share;
  const TilePlace place = {sample, 1, plan.samples, filter};
  if (threadIdx.x % kWarp == 0) epilogue.load_residual(place), epilogue.apply_and_store(product, place);
}

}  // namespace ne::cuda
