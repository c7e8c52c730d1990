// The small kernel between a batch or group norm's two passes. A block takes one group.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/sums.cuh"
#include "cuda/common/vector_io.cuh"
#include "cuda/norms/args.h"
#include "cuda/tuning.h"

namespace ne::cuda {

struct BlockTeam {
  static NE_INLINE int rank() { return threadIdx.x; }
  static NE_INLINE int size() { return blockDim.x; }
  static NE_INLINE void meet() { __syncthreads(); }

  static NE_INLINE SumPair sum(SumPair pair, int width) {
    double sums[] = {pair.first, pair.second};
    sum_in_block(sums, width);
    return {sums[0], sums[1]};
  }

  static NE_INLINE double read(const char* data, DType dtype, int64_t index) {
    if (dtype == DType::kFloat64) return reinterpret_cast<const double*>(data)[index];
    float value;
    visit_tuned_type(dtype, [&](auto tag) {
      value = widen(reinterpret_cast<const typename decltype(tag)::Type*>(data)[index]);
    });
    return value;
  }

  static NE_INLINE void write(char* data, DType dtype, int64_t index, double value) {
    visit_vector_type<double, 1>(dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      reinterpret_cast<T*>(data)[index] = round_to<T>(value);
    });
  }
};

template <class Real, bool kIsBackward>
__global__ void __launch_bounds__(tuning::kGroupThreads)
    group_kernel(const __grid_constant__ GroupArgs args) {
  const GroupFinisher<Real, BlockTeam> finisher(args.plan, args.partials, args.parts, blockIdx.x);
  // The kernel before this one writes only partial sums.
  const auto await = [] { take_turn(); };
  kIsBackward ? finisher.find_slopes(await) : finisher.find_affines(await);
}

}  // namespace ne::cuda
