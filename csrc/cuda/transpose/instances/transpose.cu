// The kernel that turns maps, for each size of element.
#include "cuda/common/early_launch.cuh"
#include "cuda/transpose/transpose.h"

namespace ne::cuda {

template <class Bits>
__global__ void __launch_bounds__(tuning::transpose::kThreads)
    transpose_kernel(const __grid_constant__ TransposeArgs args) {
  using namespace tuning::transpose;
  constexpr int kLines = kThreads / kSide, kTurns = kSide / kLines;
  __shared__ uint32_t tile[kSide][kSide + 1];  // A column then lies in different banks.
  const TransposePlan& plan = args.plan;
  const uint32_t line = args.by_tiles_across.divide(blockIdx.x);
  const uint32_t sample = args.by_tiles_down.divide(line);
  const uint32_t top = (line - sample * args.tiles_down) * kSide;
  const uint32_t left = (blockIdx.x - line * args.tiles_across) * kSide;
  const uint32_t rows = plan.rows, columns = plan.columns;
  const uint32_t along = threadIdx.x % kSide, first = threadIdx.x / kSide;
  const Bits* const x = static_cast<const Bits*>(plan.x) + (sample * rows + top) * columns + left;
  Bits* const out = static_cast<Bits*>(plan.out) + (sample * columns + left) * rows + top;

  take_turn();
  Bits values[kTurns];
#pragma unroll
  for (uint32_t i = 0, row = first; i < kTurns; ++i, row += kLines)
    values[i] = top + row < rows && left + along < columns ? x[row * columns + along] : 0;
#pragma unroll
  for (uint32_t i = 0; i < kTurns; ++i) tile[first + i * kLines][along] = values[i];
  __syncthreads();
#pragma unroll
  for (uint32_t i = 0, column = first; i < kTurns; ++i, column += kLines) {
    if (left + column < columns && top + along < rows)
      out[column * rows + along] = tile[along][column];
  }
}

Kernel<TransposeArgs> transpose_kernel_for(int element_bytes) {
  return handle_of(element_bytes == 2 ? transpose_kernel<uint16_t> : transpose_kernel<uint32_t>);
}

}  // namespace ne::cuda
