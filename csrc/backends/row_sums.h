// Adds up the rows of a matrix, as the gradients of biases and scales need. On CUDA, ATen's sum
// over a leading dimension takes several times as long as the kernel for the means of maps.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/ops/sum.h>

#include "backends/operands.h"
#include "dispatch/evaluate.h"

namespace ne {

// A taller matrix is summed in two steps, of which the first takes so many rows at a time.
constexpr int64_t kMostRowsOfOneSum = 4096, kRowsOfAPartialSum = 512;

// The sums are in float32 or better, and in a fixed order. `out` must be contiguous, if it is
// given.
inline at::Tensor sum_of_rows(const at::Tensor& matrix, at::Tensor out = {}) {
  TORCH_CHECK(matrix.dim() == 2, "_sum_of_rows: x must be a matrix, but has shape ",
              matrix.sizes());
  const int64_t rows = matrix.size(0), columns = matrix.size(1), size = matrix.element_size();
  const at::ScalarType type = at::toOpMathType(matrix.scalar_type());
  if (!out.defined()) out = allocate_for_kernel({{{columns}, {1}}, type, matrix.device()});
  const std::optional<DType> dtype = kernel_dtype(matrix.scalar_type());
  const int64_t pitch = matrix.stride(0) * size;
  if (matrix.is_cuda() && !is_rocm() && dtype && is_tuned(*dtype) && !matrix.is_neg() &&
      out.scalar_type() == type && matrix.numel() > 0 && matrix.numel() <= INT32_MAX &&
      matrix.stride(1) == 1 &&
      (reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) | columns * size | pitch) % 16 == 0) {
    const int64_t tall = rows > kMostRowsOfOneSum ? kRowsOfAPartialSum : rows;
    const int64_t parts = (rows + tall - 1) / tall;
    const at::Tensor sums = parts > 1 ? out.new_empty({parts, columns}) : out;
    const MapMeanPlan plan = {*dtype,
                              int(parts),
                              int(columns * size / 16),
                              int(tall),
                              {operand_at(matrix).data, {tall * pitch, pitch}},
                              operand_at(sums).data,
                              /*gives_sums=*/true,
                              int(parts * tall - rows)};
    if (cuda::try_to_run(plan, matrix.device())) return parts > 1 ? sum_of_rows(sums, out) : out;
  }
  if (out.scalar_type() == type) return at::sum_out(out, matrix, 0, false, type);
  return out.copy_(sum_of_rows(matrix));
}

}  // namespace ne
