// Sums over the threads of a warp or of a block. Each has a fixed order, so results repeat.
#pragma once

#include "cuda/common/launch.h"
#include "cuda/common/packet.cuh"

namespace ne::cuda {

// Adds up the values over the lanes that are `step` apart within a run of `width` lanes, and gives
// all of them the totals. Both are powers of two, and the width is at most a warp.
template <class Real, int kCount>
NE_INLINE void sum_in_warp(Real (&values)[kCount], int width, int step = 1) {
  for (int distance = step; distance < width; distance *= 2) {
#pragma unroll
    for (Real& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
}

template <class Real>
NE_INLINE Real sum_in_warp(Real value, int width) {
  Real values[] = {value};
  return sum_in_warp(values, width), values[0];
}

// The same over neighbouring threads, whose number may also be whole warps. All threads of the
// block must call this.
template <class Real, int kCount>
NE_INLINE void sum_in_block(Real (&values)[kCount], int width) {
  sum_in_warp(values, min(width, kWarp));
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

// Adds up values that lie `pitch` apart in memory.
template <class Real>
NE_INLINE Real column_total(const Real* first, int rows, int pitch) {
  Real total = 0;
#pragma unroll 4
  for (int row = 0; row < rows; ++row) total += first[row * pitch];
  return total;
}

}  // namespace ne::cuda
