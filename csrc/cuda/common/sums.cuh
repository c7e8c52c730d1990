// Sums over the threads of a warp or of a block. Each has a fixed order, so results repeat.
#pragma once

#include "cuda/common/launch.h"
#include "cuda/common/packet.cuh"

namespace ne::cuda {

// Adds up the values over each run of `width` lanes, a power of two, and gives all of them the
// totals.
template <class Real, int kCount>
NE_INLINE void sum_across_lanes(Real (&values)[kCount], int width) {
  for (int distance = 1; distance < min(width, kWarp); distance *= 2) {
#pragma unroll
    for (Real& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
}

// Here the width may also be whole warps. All threads of the block must call this.
template <class Real, int kCount>
NE_INLINE void sum_across_threads(Real (&values)[kCount], int width) {
  sum_across_lanes(values, width);
  if (width <= kWarp) return;
  __shared__ Real of_warps[kCount][16];
  const int warp = threadIdx.x / kWarp, warps = width / kWarp, first = warp - warp % warps;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (threadIdx.x % kWarp == 0) of_warps[i][warp] = values[i];
    values[i] = 0;
  }
  __syncthreads();
#pragma unroll 1
  for (int w = first; w < first + warps; ++w) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += of_warps[i][w];
  }
}

template <class Real>
NE_INLINE Real column_total(const Real* first, int rows, int pitch) {
  Real total = 0;
#pragma unroll 4
  for (int row = 0; row < rows; ++row) total += first[row * pitch];
  return total;
}

}  // namespace ne::cuda
