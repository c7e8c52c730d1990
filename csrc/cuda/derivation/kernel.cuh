// The kernel that derives scales, biases and folded weights; see derivation.h.
#pragma once

#include "cuda/common/packet.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/derivation/derivation.h"
#include "cuda/tuning.h"
#include "math/derivation.h"

namespace ne::cuda {

NE_INLINE char* address_at(const DerivationOperand& operand, int index) {
  return operand.data + int64_t{index} * operand.stride;
}

// A warp scales one row. Each thread returns its share of the folded row's sum of squares.
template <class From, class To, int kWidth>
NE_INLINE float fold_row(const char* weights, char* folded, int columns, float factor) {
  constexpr int kLoads = tuning::derivation::kLoads, kStep = kWarp * kWidth;
  float squares = 0;
  for (int first = threadIdx.x % kWarp * kWidth; first < columns; first += kLoads * kStep) {
    Packet<kWidth * sizeof(From)> packets[kLoads];
#pragma unroll
    for (int i = 0, column = first; i < kLoads; ++i, column += kStep) {
      load_packet<kWidth * sizeof(From)>(packets[i], weights + column * sizeof(From),
                                         column < columns);
    }
#pragma unroll
    for (int i = 0, column = first; i < kLoads; ++i, column += kStep) {
      if (column >= columns) break;
      float values[kWidth];
      unpack<From>(values, packets[i]);
#pragma unroll
      for (float& value : values) value *= factor, squares = fmaf(value, value, squares);
      store_vector<To>(folded + column * sizeof(To), values, true);
    }
  }
  return squares;
}

// The same for a row that becomes channels_last. A thread takes all taps of a channel, so the
// warp's stores are adjacent, and its loads share their cache lines.
template <class From, class To>
NE_INLINE float fold_and_turn_row(const char* weights, char* folded, int columns, int taps,
                                  float factor) {
  constexpr int kLoads = tuning::derivation::kTapLoads;
  const int channels = columns / taps;
  float squares = 0;
  for (int channel = threadIdx.x % kWarp; channel < channels; channel += kWarp) {
    const From* const own = reinterpret_cast<const From*>(weights) + channel * taps;
    for (int first = 0; first < taps; first += kLoads) {
      float values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        values[i] = first + i < taps ? widen(__ldg(own + first + i)) * factor : 0;
#pragma unroll
      for (int i = 0; i < kLoads && first + i < taps; ++i) {
        squares = fmaf(values[i], values[i], squares);
        reinterpret_cast<To*>(folded)[(first + i) * channels + channel] = round_to<To>(values[i]);
      }
    }
  }
  return squares;
}

// Says whether one of the block's rows does not fit float16.
template <class From, class To>
NE_INLINE bool fold_rows(const DerivationJob& job, const DerivationOperand* operands, int first,
                         int rows, const float2* factors_and_floors) {
  constexpr int kWidth = 16 / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
  const bool has_vectors =
      job.columns % kWidth == 0 && reinterpret_cast<uintptr_t>(operands[0].data) % 16 == 0;
  bool has_failed = false;
  for (int row = threadIdx.x / kWarp; row < rows; row += tuning::derivation::kThreads / kWarp) {
    const auto [factor, faintest] = factors_and_floors[row];
    const char* const weights = address_at(operands[0], first + row);
    char* const folded = address_at(operands[1], first + row);
    float squares =
        job.taps > 1  ? fold_and_turn_row<From, To>(weights, folded, job.columns, job.taps, factor)
        : has_vectors ? fold_row<From, To, kWidth>(weights, folded, job.columns, factor)
                      : fold_row<From, To, 1>(weights, folded, job.columns, factor);
    if (std::is_same_v<To, __half> && job.faintest > 0) {
      squares = sum_in_warp(squares, kWarp);
      has_failed |= misfits_float16(squares, job.columns, faintest);
    }
  }
  return has_failed;
}

__global__ void __launch_bounds__(tuning::derivation::kThreads)
    derivation_kernel(const __grid_constant__ DerivationArgs args) {
  constexpr int kThreads = tuning::derivation::kThreads, kLineBytes = 128;
  int j = 0;
  for (int step = DerivationArgs::kJobs / 2; step > 0; step /= 2) {
    if (j + step < args.job_count && args.first_blocks[j + step] <= blockIdx.x) j += step;
  }
  const DerivationJob job = args.jobs[j];
  const DerivationOperand* const operands = args.operands + job.first_operand;
  const int first = (blockIdx.x - args.first_blocks[j]) * args.indices_in_block[j];
  const int count = min(int{args.indices_in_block[j]}, job.length - first);
  const int index = first + threadIdx.x;

  // The steps load one operand after another, and the fold waits for the steps. So all of the
  // block's memory is asked for first.
  const bool folds = job.columns > 0;
  for (int i = 2 * folds; threadIdx.x < count && i < job.operands; ++i)
    prefetch_into_l2(address_at(operands[i], index));
  const int64_t folded_bytes = folds ? int64_t{count} * operands[0].stride : 0;
  for (int64_t at = threadIdx.x * kLineBytes; at < folded_bytes; at += kThreads * kLineBytes)
    prefetch_into_l2(address_at(operands[0], first) + at);

  __shared__ float2 factors_and_floors[kThreads];
  bool has_failed = false;
  if (threadIdx.x < count) {
    const auto visit_element = [&](int operand, auto&& visitor) {
      char* const address = address_at(operands[operand], index);
      if (operands[operand].dtype == DType::kFloat64)
        return visitor(*reinterpret_cast<double*>(address));
      visit_tuned_type(operands[operand].dtype, [&](auto tag) {
        visitor(*reinterpret_cast<typename decltype(tag)::Type*>(address));
      });
    };
    const auto load = [&](int operand, double* value) {
      visit_element(operand, [&](auto element) {
        if constexpr (std::is_same_v<decltype(element), double>) {
          *value = element;
        } else {
          *value = widen(element);
        }
      });
    };
    const auto store = [&](int operand, const double* value) {
      visit_element(operand, [&](auto& element) {
        element = round_to<std::decay_t<decltype(element)>>(*value);
      });
    };
    const auto round = [](DType dtype, float value) -> double {
      visit_tuned_type(
          dtype, [&](auto tag) { value = widen(round_to<typename decltype(tag)::Type>(value)); });
      return value;
    };
    double results[kMostDerivationSteps][1];
    has_failed = run_steps(args.steps + job.first_step, job.steps, 1, results, load, store, round);
    if (folds)
      factors_and_floors[threadIdx.x] = make_float2(*results[job.factor], *results[job.faintest]);
  }
  if (folds) {
    __syncthreads();
    visit_tuned_type(operands[0].dtype, [&](auto from) {
      visit_tuned_type(operands[1].dtype, [&](auto to) {
        has_failed |= fold_rows<typename decltype(from)::Type, typename decltype(to)::Type>(
            job, operands, first, count, factors_and_floors);
      });
    });
  }
  if (has_failed) args.failures[j * args.failure_stride] = 1;
}

}  // namespace ne::cuda
