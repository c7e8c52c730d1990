// The mean, or the sum, of whole maps.
#pragma once

#include "cuda/common/cluster_sum.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/pooling/pooling.h"
#include "cuda/tuning.h"

namespace ne::cuda {

template <class T>
__global__ void __launch_bounds__(tuning::map_mean::kThreads)
    map_mean_kernel(const __grid_constant__ MapMeanArgs args) {
  using namespace tuning::map_mean;
  constexpr int kWidth = 16 / sizeof(T), kWarps = kThreads / kWarp, kPitch = kWidestStrip * kWidth;
  __shared__ float of_warps[kWarps][kPitch];
  __shared__ float of_blocks[kLargestCluster * kPitch];
  const MapMeanPlan& plan = args.plan;
  const uint32_t across = args.across, blocks = args.cluster_blocks, channels = across * kWidth;
  if (blocks > 1) ClusterSum<float>::open(blocks * channels);
  const uint32_t block = blockIdx.x & (blocks - 1), tile = blockIdx.x >> (__ffs(blocks) - 1);
  const uint32_t sample = args.by_strips.divide(tile);
  const uint32_t first_vector = (tile - sample * args.strips) * across;
  const uint32_t vector = first_vector + (threadIdx.x & (across - 1)), shift = __ffs(across) - 1;
  const uint32_t missing = sample + 1 == plan.samples ? plan.missing_pixels : 0;
  const uint32_t down = blocks * kThreads >> shift,
                 pixels = vector < plan.vectors ? plan.pixels - missing : 0;
  const char* const top = plan.x.at(sample, 0) + 16 * vector;

  take_turn();
  float sums[kWidth] = {};
#pragma unroll 1
  for (uint32_t row = (block * kThreads + threadIdx.x) >> shift; row < pixels;
       row += kLoads * down) {
    Packet<16> packets[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      load_packet<16>(packets[i], top + (row + i * down) * plan.x.strides[1],
                      row + i * down < pixels);
    float values[kWidth];
    each_element<kLoads, kWidth>([&](int i, int k) {
      if (k == 0) unpack<T>(values, packets[i]);
      sums[k] += values[k];
    });
  }

  sum_in_warp(sums, kWarp, across);
  if (const uint32_t lane = threadIdx.x % kWarp; lane < across) {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) of_warps[threadIdx.x / kWarp][lane * kWidth + k] = sums[k];
  }
  __syncthreads();
  if (blocks > 1) ClusterExchange::wait_until_open();
  if (threadIdx.x >= channels) return;
  float total = 0;
  for (const auto& warp : of_warps) total += warp[threadIdx.x];
  if (blocks > 1) {
    const ClusterSum<float> cluster = {of_blocks, kPitch, blocks, int(block)};
    cluster.send(threadIdx.x, total);
    ClusterExchange::wait_for_delivery();
    total = cluster.total(threadIdx.x);
  }
  const uint32_t channel = first_vector * kWidth + threadIdx.x, all = plan.vectors * kWidth;
  if (block > 0 || channel >= all) return;
  if (plan.gives_sums) {
    reinterpret_cast<float*>(plan.out)[sample * all + channel] = total;
  } else {
    reinterpret_cast<T*>(plan.out)[sample * all + channel] = round_to<T>(total * args.share);
  }
}

}  // namespace ne::cuda
