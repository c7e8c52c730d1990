// A block finishes one sample's means from their partial sums. Each warp then applies its filters.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/convolution/convolution.h"
#include "cuda/convolution/epilogue.cuh"
#include "cuda/convolution/tuning.h"

namespace ne::cuda {

template <class T>
__global__ void __launch_bounds__(tuning::convolution::kSqueezeThreads, 2)
    squeeze_kernel(const __grid_constant__ SqueezeArgs args) {
  using tuning::convolution::kSqueezeLoads, tuning::convolution::kSqueezeThreads;
  constexpr int kParts = tuning::convolution::kPartsOfASqueezingThread;
  constexpr int kWidth = 16 / sizeof(T), kStep = kWarp * kWidth, kWarps = kSqueezeThreads / kWarp;
  extern __shared__ float4 of_teams[];
  const SqueezePlan& plan = args.plan;
  const int32_t sample = args.by_columns.divide(blockIdx.x), vectors = plan.channels / 4;
  int32_t filter = (blockIdx.x - sample * args.columns) * kWarps + threadIdx.x / kWarp;
  const int32_t own_channel = threadIdx.x % kWarp * kWidth;
  Packet<16> weights[kSqueezeLoads];
  const auto load_weights = [&](int32_t channel) {
    const char* const row = plan.weight + int64_t{filter} * plan.channels * sizeof(T);
#pragma unroll
    for (int i = 0; i < kSqueezeLoads; ++i, channel += kStep)
      load_packet<16>(weights[i], row + channel * sizeof(T),
                      channel < plan.channels && filter < plan.filters);
  };
  ConvolutionEpilogue<T, 1, 1> epilogue(plan.epilogue, plan.filters);
  if (!plan.weights_are_settled) await_previous_kernel();
  load_weights(own_channel), epilogue.load_parameters(filter);

  take_turn();
  for (int32_t task = threadIdx.x; task < int32_t(args.teams) * vectors; task += kSqueezeThreads) {
    const char* const sums =
        reinterpret_cast<const char*>(plan.sums + sample * plan.parts * plan.channels);
    const int32_t step = args.teams * vectors, end = plan.parts * vectors;
    float total[4] = {};
#pragma unroll 1
    for (int32_t first = task; first < end; first += kParts * step) {
      Packet<16> parts[kParts];
#pragma unroll
      for (int i = 0, at = first; i < kParts; ++i, at += step)
        load_packet<16>(parts[i], sums + int64_t{at} * 16, at < end);
      each_element<kParts, 4>(
          [&](int i, int k) { total[k] += __uint_as_float(parts[i].words[k]); });
    }
    of_teams[task] = {total[0], total[1], total[2], total[3]};
  }
  __syncthreads();
  float* const totals = reinterpret_cast<float*>(of_teams);
  if (args.teams > 1) {
    for (int32_t i = threadIdx.x; i < plan.channels; i += kSqueezeThreads)
      totals[i] = column_total(totals + i, args.teams, plan.channels);
    __syncthreads();
  }

  while (filter < plan.filters) {
    float product[1][1] = {};
    for (int32_t channel = own_channel; true; load_weights(channel)) {
#pragma unroll
      for (int i = 0; i < kSqueezeLoads; ++i, channel += kStep) {
        float w[kWidth];
        unpack<T>(w, weights[i]);
#pragma unroll
        for (int k = 0; k < kWidth; k += 4) {
          const float4 x = channel < plan.channels ? of_teams[(channel + k) / 4] : float4{};
          product[0][0] += x.x * w[k] + x.y * w[k + 1] + x.z * w[k + 2] + x.w * w[k + 3];
        }
      }
      if (channel >= plan.channels) break;
    }
    const TilePlace place = {sample, 1, plan.samples, filter};
    filter += args.columns * kWarps;
    load_weights(own_channel);
    product[0][0] = sum_in_warp(product[0][0], kWarp) * plan.share;
    if (threadIdx.x % kWarp == 0)
      epilogue.load_residual(place), epilogue.apply_and_store(product, place);
    epilogue.load_parameters(filter);
  }
}

}  // namespace ne::cuda
