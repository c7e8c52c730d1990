// Max and average pooling over windows, and the mean of whole maps.
#pragma once

#include "cuda/common/cluster_sum.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/packet.cuh"
#include "cuda/common/scalar_lanes.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/pooling/pooling.h"
#include "cuda/tuning.h"

namespace ne::cuda {

// The pixels of one window along one axis, without its padding.
struct WindowSpan {
  int first, end, counted;  // A mean divides by the product of both axes' counts.

  NE_INLINE WindowSpan(int place, const WindowAxis& axis, bool counts_padding) {
    const int start = place * axis.stride - axis.padding;
    first = max(start, 0), end = min(start + axis.size, axis.x_size);
    counted = counts_padding ? min(axis.size, axis.x_size + axis.padding - start) : end - first;
  }
};

// A thread loads 3x3 pixels at a time, which is all of the usual windows.
template <class T, bool kIsMax>
__global__ void __launch_bounds__(tuning::kElementwiseThreads)
    window_pool_kernel(const __grid_constant__ WindowPoolArgs args) {
  constexpr int kWidth = 16 / sizeof(T), kSide = 3;
  constexpr uint32_t kNegativeInfinities = sizeof(T) == 4              ? 0xff800000
                                           : std::is_same_v<T, __half> ? 0xfc00fc00
                                                                       : 0xff80ff80;
  const WindowPoolPlan& plan = args.plan;
  const uint32_t index = blockIdx.x * tuning::kElementwiseThreads + threadIdx.x;
  if (index >= args.threads) return;
  const uint32_t pixel = args.by_vectors.divide(index), line = args.by_width.divide(pixel);
  const uint32_t sample = args.by_height.divide(line), vector = index - pixel * plan.vectors;
  const int row = line - sample * plan.down.out_size, column = pixel - line * plan.across.out_size;
  const auto address_in = [&](const PooledMap& map, int y, int x) {
    return map.at(sample, y, x) + 16 * vector;
  };
  const WindowSpan rows(row, plan.down, plan.counts_padding);
  const WindowSpan columns(column, plan.across, plan.counts_padding);

  take_turn();
  float results[kWidth];
  for (float& result : results) result = kIsMax ? -INFINITY : 0;
#pragma unroll 1
  for (int top = rows.first; top < rows.end; top += kSide) {
#pragma unroll 1
    for (int left = columns.first; left < columns.end; left += kSide) {
      const char* const corner = address_in(plan.x, top, left);
      Packet<16> packets[kSide][kSide];
      each_element<kSide, kSide>([&](int y, int x) {
        load_packet<16>(packets[y][x], corner + y * plan.x.strides[1] + x * plan.x.strides[2],
                        top + y < rows.end && left + x < columns.end,
                        kIsMax ? kNegativeInfinities : 0);
      });
      each_element<kSide, kSide>([&](int y, int x) {
        float values[kWidth];
        unpack<T>(values, packets[y][x]);
#pragma unroll
        for (int k = 0; k < kWidth; ++k)
          results[k] = kIsMax ? Lanes<float>::max(results[k], values[k]) : results[k] + values[k];
      });
    }
  }
  if constexpr (!kIsMax) {
    // With a reciprocal, the mean of 121 ones would be just below 1.
    for (float& result : results) result /= float(rows.counted) * columns.counted;
  }
  store_vector<T>(address_in(plan.out, row, column), results, true);
}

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
  const uint32_t down = blocks * kThreads >> shift,
                 pixels = vector < plan.vectors ? plan.pixels : 0;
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
  if (block == 0 && channel < all)
    reinterpret_cast<T*>(plan.out)[sample * all + channel] = round_to<T>(total * args.share);
}

}  // namespace ne::cuda
