// A thread makes a strip of a few channels and columns.
//
// On a large map it walks down its strip, and adds each input row to all the sums that the row
// reaches, so nothing is loaded twice. On a small map it makes one row, and loads all at once.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/convolution/convolution.h"
#include "cuda/convolution/epilogue.cuh"
#include "cuda/convolution/tuning.h"

namespace ne::cuda {

// A step takes kStride rows of the input. A row of the result takes kSteps steps.
template <class T, int kSize, int kStride, int kWidth, int kColumns>
struct DepthwiseStrip {
  static constexpr int kSteps = (kSize + kStride - 1) / kStride, kTaps = kSize * kSize;
  static constexpr int kReach = (kColumns - 1) * kStride + kSize, kBytes = kWidth * sizeof(T);
  using Rows = Packet<kBytes>[kStride][kReach];

  struct alignas(4 * kWidth) Weights {
    float of[kWidth];
  };

  float sums[kSteps][kColumns][kWidth] = {};  // The last is that of the oldest row.

  NE_INLINE void next_step() {
#pragma unroll
    for (int age = kSteps - 1; age >= 0; --age) {
      each_element<kColumns, kWidth>(
          [&](int i, int k) { sums[age][i][k] = age > 0 ? sums[max(age - 1, 0)][i][k] : 0; });
    }
  }

  // weights_of(tap) gives its Weights.
  template <class WeightsOf>
  NE_INLINE void add(const Rows& rows, WeightsOf&& weights_of) {
    each_element<kStride, kReach>([&](int row, int column) {
      float x[kWidth];
      unpack<T>(x, rows[row][column]);
      each_element<kSteps, kColumns>([&](int age, int i) {
        const int down = age * kStride + row, across = column - i * kStride;
        if (down >= kSize || across < 0 || across >= kSize) return;
        const Weights weights = weights_of(down * kSize + across);
#pragma unroll
        for (int k = 0; k < kWidth; ++k)
          sums[age][i][k] = fmaf(x[k], weights.of[k], sums[age][i][k]);
      });
    });
  }
};

template <class T, int kSize, int kStride, int kForm>
__global__ void __launch_bounds__(
    tuning::convolution::depthwise_variant(kSize, kStride, kForm).threads,
    tuning::convolution::depthwise_variant(kSize, kStride, kForm).blocks)
    depthwise_kernel(const __grid_constant__ DepthwiseArgs args) {
  constexpr auto kShape = tuning::convolution::depthwise_variant(kSize, kStride, kForm);
  constexpr int kWidth = kShape.channels, kColumns = kShape.columns;
  using Strip = DepthwiseStrip<T, kSize, kStride, kWidth, kColumns>;
  constexpr int kSteps = Strip::kSteps, kFilterBytes = Strip::kTaps * sizeof(T);
  extern __shared__ float4 depthwise_weights[];
  __shared__ float of_threads[kShape.threads * kWidth];
  const ConvolutionPlan& plan = args.plan;
  const ConvolutionAxis &down = plan.down, &across = plan.across;
  const uint32_t block = args.by_groups.divide(blockIdx.x), sample = args.by_parts.divide(block);
  const int32_t first_channel = (blockIdx.x - block * args.groups) * args.vectors * kWidth;
  const int32_t channels = min(int32_t(args.vectors) * kWidth, plan.channels - first_channel);
  const uint32_t own_strip = args.by_vectors.divide(threadIdx.x);
  const int32_t own_channel = (threadIdx.x - own_strip * args.vectors) * kWidth;
  const uint32_t index = (block - sample * args.parts) * args.strips + own_strip;
  const int32_t band = args.by_strips_across.divide(index), first_row = band * args.rows;
  const int32_t first_column = (index - band * args.strips_across) * kColumns;
  const bool is_live = own_strip < args.strips && own_channel < channels;
  const int32_t rows = is_live ? min(int32_t(args.rows), down.out_size - first_row) : 0;
  const int32_t top = first_row * kStride - down.padding;
  const int32_t left = first_column * kStride - across.padding;
  const char* const corner = plan.x + int64_t{sample} * plan.sample_stride +
                             int64_t{left} * across.x_stride +
                             (first_channel + own_channel) * sizeof(T);
  // The walk asks for a step more than it needs, and the window may end in mid-step.
  const uint32_t bottom =
      rows > 0 ? max(0, min(down.x_size, top + (rows - 1) * kStride + kSize)) : 0;
  const auto load = [&](int32_t step, typename Strip::Rows& x) {
#pragma unroll
    for (int row = 0; row < kStride; ++row) {
      const int32_t y = top + step * kStride + row;
      const char* address = corner + int64_t{y} * down.x_stride;
      asm("" : "+l"(address));  // Otherwise each load would add up its three parts.
      const uint32_t width = uint32_t(y) < bottom ? across.x_size : 0;
#pragma unroll
      for (int column = 0; column < Strip::kReach; ++column, address += across.x_stride)
        load_packet<Strip::kBytes>(x[row][column], address, uint32_t(left + column) < width);
    }
  };

  if (!plan.weights_are_settled) await_previous_kernel();
  ConvolutionEpilogue<T, kColumns, kWidth> epilogue(plan.epilogue, plan.filters);
  epilogue.load_parameters(first_channel + own_channel);
  // The block turns its weights, so that each tap's channels lie side by side.
  const uint4* const given =
      reinterpret_cast<const uint4*>(plan.weight + int64_t{first_channel} * kFilterBytes);
  float* const turned = reinterpret_cast<float*>(depthwise_weights);
  const int32_t pitch = (args.vectors + 1) * kWidth;
#pragma unroll 2
  for (int32_t i = threadIdx.x; i < channels * kFilterBytes / 16; i += blockDim.x) {
    constexpr int kCount = 16 / sizeof(T);
    float values[kCount];
    unpack<T>(values, packet_of(given[i]));
    const int32_t channel = i * kCount / Strip::kTaps, tap = i * kCount % Strip::kTaps;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const bool is_next = tap + k >= Strip::kTaps;
      turned[(tap + k - is_next * Strip::kTaps) * pitch + channel + is_next] = values[k];
    }
  }
  __syncthreads();
  const auto read_weights = [&](int tap) {
    return *reinterpret_cast<const typename Strip::Weights*>(turned + tap * pitch +
                                                             (is_live ? own_channel : 0));
  };
  Strip strip;

  float totals[kWidth] = {};
  const auto finish = [&](int32_t row) {
    const int32_t line = (sample * down.out_size + first_row + row) * across.out_size;
    const TilePlace place = {line + first_column, 1, line + across.out_size,
                             first_channel + own_channel};
    auto& values = strip.sums[kSteps - 1];
    epilogue.load_residual(place);
    epilogue.apply_and_store(values, place);
    if (args.sums == nullptr) return;
    each_element<kColumns, kWidth>([&](int i, int k) {
      if (first_column + i < across.out_size) totals[k] += values[i][k];
    });
  };

  if constexpr (kForm == tuning::convolution::kWalking) {
    typename Strip::Weights weights[Strip::kTaps];
#pragma unroll
    for (int tap = 0; tap < Strip::kTaps; ++tap) weights[tap] = read_weights(tap);
    take_turn();
    int32_t step = min(max(-top, 0) / kStride, kSteps - 1);  // Rows of padding add nothing.
    typename Strip::Rows next;
    load(step, next);
#pragma unroll 1
    for (const int32_t end = rows > 0 ? rows + kSteps - 1 : 0; step < end; ++step) {
      typename Strip::Rows x;
      each_element<kStride, Strip::kReach>([&](int i, int k) { x[i][k] = next[i][k]; });
      load(step + 1, next);
      // Threads that share a sector each ask for another of its columns.
      const int32_t column = across.padding + own_channel / kWidth % (kColumns * kStride);
#pragma unroll
      for (int row = 0; row < kStride; ++row) {
        const int32_t y = top + (step + tuning::convolution::kStepsAhead) * kStride + row;
        if (uint32_t(y) < bottom && left + column < across.x_size)
          prefetch_into_l2(corner + int64_t{y} * down.x_stride + int64_t{column} * across.x_stride);
      }
      if (top + step * kStride < int32_t(bottom)) {
        strip.next_step(), strip.add(x, [&](int tap) { return weights[tap]; });
      } else {
        strip.next_step();
      }
      if (step >= kSteps - 1) finish(step - (kSteps - 1));
    }
  } else {
    take_turn();
    typename Strip::Rows x[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) load(step, x[step]);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) strip.next_step(), strip.add(x[step], read_weights);
    if (rows > 0) finish(0);
  }

  if (args.sums == nullptr) return;
#pragma unroll
  for (int k = 0; k < kWidth; ++k) of_threads[threadIdx.x * kWidth + k] = totals[k];
  __syncthreads();
  for (int32_t channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    args.sums[int64_t{block} * plan.channels + first_channel + channel] =
        column_total(of_threads + channel, args.strips, args.vectors * kWidth);
  }
}

}  // namespace ne::cuda
