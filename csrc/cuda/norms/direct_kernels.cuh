// Layer, RMS and group norm of small tensors, in one launch that holds its input in registers.
//
// Each warp sums its elements' distances from their own mean. The warps then share those sums once,
// and move them to the mean of all. So a large mean costs no digits, and there is only one barrier.
#pragma once

#include "cuda/common/cluster_exchange.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/norms/direct_args.h"
#include "cuda/tuning.h"
#include "math/row_statistics.h"

namespace ne::cuda {

struct alignas(16) WarpMoments {
  float count, center, sum, squares;  // The last two are of the distances from the center.
};

struct Moments {
  float center;
  RowStatistics<float> statistics;
};

// Only the first `live` vectors exist, and the others hold zeros.
template <int kItems, int kWidth>
NE_INLINE WarpMoments moments_of_warp(const float (&values)[kItems][kWidth], int live,
                                      bool subtracts_mean) {
  float totals[2] = {float(live * kWidth)}, sums[2] = {};
  each_element<kItems, kWidth>([&](int i, int k) { totals[1] += values[i][k]; });
  sum_in_warp(totals, kWarp);
  const float center =
      subtracts_mean && totals[0] > 0 ? totals[1] * Lanes<float>::reciprocal(totals[0]) : 0;
  each_element<kItems, kWidth>([&](int i, int k) {
    const float distance = i < live ? values[i][k] - center : 0;
    sums[0] += distance, sums[1] = fmaf(distance, distance, sums[1]);
  });
  sum_in_warp(sums, kWarp);
  return {totals[0], center, subtracts_mean ? sums[0] : 0, sums[1]};
}

// Every warp works this out for itself. There are at most kEach * kWarp parts.
template <int kEach>
NE_INLINE Moments merge(const WarpMoments* parts, uint32_t count, float eps) {
  const int lanes = min(1 << (32 - __clz(count - 1)), kWarp);
  WarpMoments own[kEach];
  float totals[2] = {}, sums[2] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const uint32_t part = (threadIdx.x & (lanes - 1)) + i * kWarp;
    own[i] = part < count ? parts[part] : WarpMoments{};
    totals[0] += own[i].count, totals[1] = fmaf(own[i].count, own[i].center, totals[1]);
  }
  sum_in_warp(totals, lanes);
  const float share = Lanes<float>::reciprocal(totals[0]), center = totals[1] * share;
#pragma unroll
  for (const WarpMoments& part : own) {
    const float move = part.center - center, moved = fmaf(part.count, move, part.sum);
    sums[0] += moved, sums[1] += fmaf(move, part.sum + moved, part.squares);
  }
  sum_in_warp(sums, lanes);
  return {center, {sums[1] * share, sums[0] * share, eps}};
}

// Reads the weights and the biases from channel `first` on.
template <class P, int kWidth>
NE_INLINE auto read_parameters(const DirectParameters& parameters, uint32_t first, bool wanted) {
  ScaleAndBias<float, kWidth> affine;
  affine.template load<P>({parameters.weight, kOnes<P>}, {parameters.bias, kNegativeZeros<P>},
                          first * sizeof(P), wanted);
  return affine;
}

// P is the parameters' type.
template <class T, class P>
__global__ void __launch_bounds__(tuning::kDirectNormThreads)
    direct_row_kernel(const __grid_constant__ DirectRowArgs args) {
  constexpr int kWidth = 16 / sizeof(T);
  __shared__ WarpMoments parts[tuning::kDirectNormThreads / kWarp];
  const uint32_t team = args.by_row_threads.divide(threadIdx.x);
  const uint32_t row = blockIdx.x * args.block_rows + team;
  const uint32_t vector = threadIdx.x - team * args.row_threads;
  const bool is_live = row < args.rows && vector < args.vectors;
  const bool adds = is_live && args.residual.data != nullptr;
  const auto address_in = [&](const DirectMap& map) { return map.at(0, row) + 16 * vector; };

  take_turn();
  Packet<16> x, residual;
  load_packet<16>(x, address_in(args.x), is_live);
  load_packet<16>(residual, address_in(args.residual), adds, kNegativeZeros<T>);
  const auto affine = read_parameters<P, kWidth>(args.parameters, vector * kWidth, is_live);

  float values[1][kWidth], addends[kWidth];
  unpack<T>(values[0], x), unpack<T>(addends, residual);
  each_element<1, kWidth>([&](int, int k) { values[0][k] += addends[k]; });
  // The norm is that of the sum as it is returned.
  const Packet<16> sum = pack<T>(values[0]);
  store_packet<16>(address_in(args.sum), sum, adds);
  unpack<T>(values[0], sum);

  const WarpMoments own = moments_of_warp(values, is_live, args.subtracts_mean);
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = own;
  __syncthreads();
  const uint32_t warps = args.row_threads / kWarp;
  const Moments all = merge<1>(parts + team * warps, warps, args.eps);
  each_element<1, kWidth>([&](int, int k) {
    values[0][k] = affine.apply(all.statistics.normalize(values[0][k] - all.center), k);
  });
  store_vector<T>(address_in(args.out), values[0], is_live);
}

template <class T, class P, int kWidth>
__global__ void __launch_bounds__(tuning::kDirectNormThreads, tuning::direct_group_blocks(kWidth))
    direct_group_kernel(const __grid_constant__ DirectGroupArgs args) {
  constexpr int kItems = tuning::kDirectGroupItems, kBytes = kWidth * sizeof(T);
  __shared__ WarpMoments parts[tuning::kMostDirectGroupWarps];
  const uint32_t warps = args.cluster_blocks * blockDim.x / kWarp;
  if (args.cluster_blocks > 1) ClusterExchange::open(warps * sizeof(WarpMoments));
  const uint32_t group = args.by_cluster_blocks.divide(blockIdx.x);
  const uint32_t rank = (blockIdx.x - group * args.cluster_blocks) * blockDim.x + threadIdx.x;
  const uint32_t sample = args.by_sample_groups.divide(group), row = args.by_across.divide(rank);
  const uint32_t vector = rank - row * args.across;
  const uint32_t channel = ((group - sample * args.sample_groups) * args.across + vector) * kWidth;
  int live = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) live += row < args.down && row + i * args.down < args.pixels;
  const auto address_in = [&](const DirectMap& map, int i) {
    return map.at(sample, row + i * args.down) + channel * sizeof(T);
  };
  Epilogue<OneActivation, TypedMaps<T, kItems, kWidth>> epilogue = {
      {args.activation, args.adds_last}};

  take_turn();
  Packet<kBytes> x[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    load_packet<kBytes>(x[i], address_in(args.x, i), i < live);
    epilogue.load(i, address_in(args.residual, i), i < live && args.residual.data != nullptr);
  }
  auto affine = read_parameters<P, kWidth>(args.parameters, channel, true);

  float values[kItems][kWidth];
#pragma unroll
  for (int i = 0; i < kItems; ++i) unpack<T>(values[i], x[i]);
  const WarpMoments own = moments_of_warp(values, live, true);
  const uint32_t lane = threadIdx.x % kWarp;
  if (args.cluster_blocks > 1) {
    ClusterExchange::wait_until_open();
    const float field = lane == 0   ? own.count
                        : lane == 1 ? own.center
                        : lane == 2 ? own.sum
                                    : own.squares;
    float* const fields = reinterpret_cast<float*>(parts + rank / kWarp);
    if (lane < 4) ClusterExchange::send_to_all(fields + lane, field, args.cluster_blocks);
    ClusterExchange::wait_for_delivery();
  } else {
    if (lane == 0) parts[rank / kWarp] = own;
    __syncthreads();
  }
  const Moments all = merge<tuning::kMostDirectGroupWarps / kWarp>(parts, warps, args.eps);

  // The backward pass computes the norm again from these affines, and must get the same bits.
  const float inverse = all.statistics.inverse_deviation, rest = all.statistics.mean_distance;
#pragma unroll
  for (int k = 0; k < kWidth; ++k) {
    affine.scale[k] *= inverse;
    affine.bias[k] -= rest == 0 ? 0 : rest * affine.scale[k];
  }
  if (rank == 0) args.inverse_deviations[group] = inverse;
  if (row == 0) {
    CellAffine<float>* const cells = args.affines + (group * args.across + vector) * kWidth;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) cells[k] = {all.center, affine.scale[k], affine.bias[k], rest};
  }
  each_element<kItems, kWidth>([&](int i, int k) { values[i][k] -= all.center; });
  epilogue.apply_and_store(values, affine, [&](int i) { return address_in(args.out, i); }, live);
}

}  // namespace ne::cuda
