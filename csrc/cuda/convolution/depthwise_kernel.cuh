// A depthwise convolution with its epilogue. With a stride of 1, it also gives an input's gradient.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/convolution/depthwise_walk.cuh"
#include "cuda/convolution/epilogue.cuh"

namespace ne::cuda {

template <class T, int kSize, int kStride, int kForm>
__global__ void __launch_bounds__(
    tuning::convolution::depthwise_variant(kSize, kStride, kForm).threads,
    tuning::convolution::depthwise_variant(kSize, kStride, kForm).blocks)
    depthwise_kernel(const __grid_constant__ DepthwiseArgs args) {
  constexpr auto kShape = tuning::convolution::depthwise_variant(kSize, kStride, kForm);
  constexpr int kWidth = kShape.channels, kColumns = kShape.columns;
  using Strip = DepthwiseStrip<T, kSize, kStride, kWidth, kColumns>;
  using Weights = DepthwiseWeights<T, Strip::kTaps, kWidth>;
  constexpr int kSteps = Strip::kSteps;
  __shared__ float of_threads[kShape.threads * kWidth];
  const ConvolutionPlan& plan = args.plan;
  const ConvolutionAxis &down = args.down, &across = args.across;
  const DepthwiseThread<kWidth> thread(args);
  const uint32_t sample = args.by_parts.divide(thread.part);
  const Strip strip(args, thread, sample,
                    (thread.part - sample * args.parts) * args.strips + thread.own_strip);

  if (!plan.weights_are_settled) await_previous_kernel();
  ConvolutionEpilogue<T, kColumns, kWidth> epilogue(plan.epilogue, plan.filters);
  epilogue.load_parameters(thread.channel());
  const Weights shared_weights(args, thread);

  typename Strip::Results sums = {};
  const auto add = [&](const typename Strip::Rows& rows, auto&& weights_of) {
    Strip::each_product(rows, [&](const float (&x)[kWidth], int age, int i, int tap) {
      add_products(sums[age][i], x, weights_of(tap).of);
    });
  };
  float totals[kWidth] = {};
  const auto finish = [&](int32_t row) {
    const int32_t line = (sample * down.out_size + strip.first_row + row) * across.out_size;
    const TilePlace place = {line + strip.first_column, 1, line + across.out_size,
                             thread.channel()};
    auto& values = sums[kSteps - 1];
    epilogue.load_residual(place);
    epilogue.apply_and_store(values, place);
    if (args.sums == nullptr) return;
    each_element<kColumns, kWidth>([&](int i, int k) {
      if (strip.first_column + i < across.out_size) totals[k] += values[i][k];
    });
  };

  if constexpr (kForm == tuning::convolution::kWalking) {
    typename Weights::Tap weights[Strip::kTaps];
#pragma unroll
    for (int tap = 0; tap < Strip::kTaps; ++tap) weights[tap] = shared_weights(tap);
    take_turn();
    int32_t step = strip.first_step();
    typename Strip::Rows next;
    strip.load(step, next);
#pragma unroll 1
    for (const int32_t end = strip.rows > 0 ? strip.rows + kSteps - 1 : 0; step < end; ++step) {
      typename Strip::Rows x;
      each_element<kStride, Strip::kReach>([&](int i, int k) { x[i][k] = next[i][k]; });
      strip.load(step + 1, next);
      strip.prefetch(step + tuning::convolution::kStepsAhead, thread);
      if (strip.is_below_map(step)) {
        Strip::next_step(sums);
      } else {
        Strip::next_step(sums), add(x, [&](int tap) { return weights[tap]; });
      }
      if (step >= kSteps - 1) finish(step - (kSteps - 1));
    }
  } else {
    take_turn();
    typename Strip::Rows x[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) strip.load(step, x[step]);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) Strip::next_step(sums), add(x[step], shared_weights);
    if (strip.rows > 0) finish(0);
  }

  if (args.sums == nullptr) return;
#pragma unroll
  for (int k = 0; k < kWidth; ++k) of_threads[threadIdx.x * kWidth + k] = totals[k];
  __syncthreads();
  for (int32_t channel = threadIdx.x; channel < thread.channels; channel += blockDim.x) {
    args.sums[int64_t{thread.part} * plan.channels + thread.first_channel + channel] =
        column_total(of_threads + channel, args.strips, args.vectors * kWidth);
  }
}

}  // namespace ne::cuda
