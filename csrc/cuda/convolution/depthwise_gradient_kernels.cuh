// The gradients of a depthwise convolution's weight and bias, and that of its input where the
// stride is 2.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/convolution/depthwise_walk.cuh"

namespace ne::cuda {

// Each of the four phases of a transposed convolution is a plain one, with every other tap of the
// window. They read the same pixels, so a thread makes all four. ConvolutionAxis::of_phases has
// their geometry.
template <class T, int kSize>
__global__ void __launch_bounds__(
    tuning::convolution::depthwise_variant(kSize, 2, tuning::convolution::kPhases).threads,
    tuning::convolution::depthwise_variant(kSize, 2, tuning::convolution::kPhases).blocks)
    depthwise_phases_kernel(const __grid_constant__ DepthwiseArgs args) {
  constexpr auto kShape =
      tuning::convolution::depthwise_variant(kSize, 2, tuning::convolution::kPhases);
  constexpr int kWidth = kShape.channels, kColumns = kShape.columns, kSide = (kSize + 1) / 2;
  using Strip = DepthwiseStrip<T, kSide, 1, kWidth, kColumns>;
  const ConvolutionPlan& plan = args.plan;
  const DepthwiseThread<kWidth> thread(args);
  const uint32_t sample = args.by_parts.divide(thread.part);
  const Strip strip(args, thread, sample,
                    (thread.part - sample * args.parts) * args.strips + thread.own_strip);
  take_turn();
  const DepthwiseWeights<T, kSize * kSize, kWidth> weights(args, thread);
  const int32_t left = 2 * strip.first_column - plan.across.padding % 2;
  const int64_t pitch = plan.epilogue.out.pitch;

  typename Strip::Rows x[kSide + 1];
#pragma unroll
  for (int step = 0; step < kSide; ++step) strip.load(step, x[step + 1]);
#pragma unroll 1
  for (int32_t row = 0; row < strip.rows; ++row) {
    each_element<kSide, Strip::kReach>([&](int i, int k) { x[i][0][k] = x[i + 1][0][k]; });
    strip.load(row + kSide, x[kSide]);
    float sums[2][2 * kColumns][kWidth] = {};
#pragma unroll
    for (int step = 0; step < kSide; ++step) {
      Strip::each_product(x[step], [&](const float (&values)[kWidth], int age, int i, int tap) {
        each_element<2, 2>([&](int lower, int right) {
          const int down = 2 * step - lower, across = 2 * (tap % kSide) - right;
          if (age == 0 && down >= 0 && across >= 0)
            add_products(sums[lower][2 * i + right], values, weights(down * kSize + across).of);
        });
      });
    }
    each_element<2, 2 * kColumns>([&](int lower, int i) {
      const int32_t y = 2 * (strip.first_row + row) + lower - plan.down.padding % 2;
      const int32_t line = (sample * plan.down.out_size + y) * plan.across.out_size;
      store_vector<T>(
          plan.epilogue.out.data + (line + left) * pitch + i * pitch + thread.channel() * sizeof(T),
          sums[lower][i],
          uint32_t(y) < plan.down.out_size && uint32_t(left + i) < plan.across.out_size);
    });
  }
}

// It is the forward walk with two roles exchanged: the rows of the result hold its gradient, and
// the taps are summed. The plan's `out` is that gradient. A thread walks strips of many samples, so
// that few partial sums remain.
template <class T, int kSize, int kStride>
__global__ void __launch_bounds__(
    tuning::convolution::depthwise_variant(kSize, kStride, tuning::convolution::kTapSums).threads,
    tuning::convolution::depthwise_variant(kSize, kStride, tuning::convolution::kTapSums).blocks)
    depthwise_tap_sums_kernel(const __grid_constant__ DepthwiseArgs args) {
  using namespace tuning::convolution;
  constexpr auto kShape = depthwise_variant(kSize, kStride, kTapSums);
  constexpr int kWidth = kShape.channels, kColumns = kShape.columns;
  using Strip = DepthwiseStrip<T, kSize, kStride, kWidth, kColumns>;
  constexpr int kTaps = Strip::kTaps;
  const ConvolutionPlan& plan = args.plan;
  const DepthwiseThread<kWidth> thread(args);
  const PixelList& given = plan.epilogue.out;
  const int32_t width = args.across.out_size;

  take_turn();
  float totals[kTaps + 1][kWidth] = {};  // The last is the bias's.
  const uint32_t all_strips = thread.is_live ? plan.samples * args.sample_strips : 0;
#pragma unroll 1
  for (uint32_t index = thread.part * args.strips + thread.own_strip; index < all_strips;
       index += args.parts * args.strips) {
    const uint32_t sample = args.by_sample_strips.divide(index);
    const Strip strip(args, thread, sample, index - sample * args.sample_strips);
    const int32_t corner =
        (sample * args.down.out_size + strip.first_row) * width + strip.first_column;
    const auto address_of = [&](int32_t row, int32_t column) {
      return given.data + int64_t{corner + row * width + column} * given.pitch +
             thread.channel() * sizeof(T);
    };
    typename Strip::Rows next;
    Packet<Strip::kBytes> next_grad[kColumns];
    const auto load = [&](int32_t step) {
      strip.load(step, next);
      const char* address = address_of(step, 0);
      const int32_t columns = step < strip.rows ? width - strip.first_column : 0;
#pragma unroll
      for (int i = 0; i < kColumns; ++i, address += given.pitch)
        load_packet<Strip::kBytes>(next_grad[i], address, i < columns);
    };
    const auto prefetch = [&](int32_t step) {
      strip.prefetch(step, thread);
      const int32_t column = thread.own_channel / kWidth % kColumns;
      if (step < strip.rows && strip.first_column + column < width)
        prefetch_into_l2(address_of(step, column));
    };
    load(0);
#pragma unroll
    for (int step = 1; step < kStepsAhead; ++step) prefetch(step);
    typename Strip::Results grads = {};
#pragma unroll 1
    for (int32_t step = 0; step < strip.rows || !strip.is_below_map(step); ++step) {
      typename Strip::Rows x;
      each_element<kStride, Strip::kReach>([&](int i, int k) { x[i][k] = next[i][k]; });
      Strip::next_step(grads);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) unpack<T>(grads[0][i], next_grad[i]);
      load(step + 1), prefetch(step + kStepsAhead);
      each_element<kColumns, kWidth>([&](int i, int k) { totals[kTaps][k] += grads[0][i][k]; });
      if (step < strip.first_step()) continue;
      Strip::each_product(x, [&](const float (&values)[kWidth], int age, int i, int tap) {
        add_products(totals[tap], values, grads[age][i]);
      });
    }
  }

  extern __shared__ float4 tap_sums[];
  float* const of_threads = reinterpret_cast<float*>(tap_sums);
  each_element<kTaps + 1, kWidth>([&](int tap, int k) {
    of_threads[(tap * kShape.threads + threadIdx.x) * kWidth + k] = totals[tap][k];
  });
  __syncthreads();
  float* const own = args.sums + int64_t{thread.part} * plan.channels * (kTaps + 1);
#pragma unroll 1
  for (int32_t i = threadIdx.x; i < thread.channels * (kTaps + 1); i += blockDim.x) {
    const int32_t tap = i / thread.channels, local = i - tap * thread.channels;
    const int32_t channel = thread.first_channel + local;
    own[tap < kTaps ? channel * kTaps + tap : plan.channels * kTaps + channel] = column_total(
        of_threads + tap * kShape.threads * kWidth + local, args.strips, args.vectors * kWidth);
  }
}

}  // namespace ne::cuda
