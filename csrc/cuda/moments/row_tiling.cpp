// Divides a layer or RMS norm among threads and blocks, and launches it.
#include <algorithm>

#include "cuda/moments/args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

int row_vector_width(const RowNormPlan& plan) {
  for (const int width : {8, 4}) {
    const auto suit = [&](std::initializer_list<RowOperand> operands, int most_bytes) {
      return std::all_of(operands.begin(), operands.end(), [&](const RowOperand& operand) {
        const int bytes = width * size_of(operand.dtype);
        return operand.data == nullptr ||
               (bytes <= most_bytes && operand.column == 1 && operand.row % width == 0 &&
                reinterpret_cast<uintptr_t>(operand.data) % std::min(bytes, 16) == 0);
      });
    };
    // Only the narrower vectors have a kernel for rows in chunks.
    if (width == 8 && plan.length > 8 * tuning::row_items(8) * tuning::kRowMaxThreads) continue;
    // The parameters come from the cache when they are used, so they may take two loads.
    if (!plan.in_double && plan.length % width == 0 && suit({plan.weight, plan.bias}, 32) &&
        suit({plan.x, plan.residual, plan.sum, plan.out, plan.grad, plan.sum_grad, plan.dx}, 16))
      return width;
  }
  return 1;
}

}  // namespace

RowTiling tile_by_rows(const RowNormPlan& plan, int multiprocessors) {
  constexpr int kMostThreads = tuning::kRowMaxThreads;
  RowTiling tiling = {row_vector_width(plan)};
  const int64_t needed = ceil_div(plan.length / tiling.width, tuning::row_items(tiling.width));
  tiling.lanes = 1;
  while (tiling.lanes < needed && tiling.lanes < kWarp) tiling.lanes *= 2;
  if (needed > kWarp) tiling.lanes = std::min<int64_t>(round_up(needed, kWarp), kMostThreads);
  tiling.chunks = ceil_div(needed, tiling.lanes);

  // A backward block leaves partial sums as long as a row, so those blocks are few and live long.
  const bool is_backward = plan.grad.data != nullptr;
  const int threads = is_backward ? kMostThreads : tuning::kRowThreads;
  tiling.teams = tiling.lanes > kWarp ? 1 : threads / tiling.lanes;
  const int64_t resident = multiprocessors * (kMostThreads / (tiling.lanes * tiling.teams));
  tiling.blocks =
      std::min<int64_t>(ceil_div(plan.rows, tiling.teams), is_backward ? resident : INT32_MAX);
  return tiling;
}

cudaError_t launch_row_norm(const RowNormPlan& plan, const RowTiling& tiling, void* partials,
                            cudaStream_t stream) {
  const uint32_t threads = tiling.lanes * tiling.teams;
  const uint32_t shared_bytes = partials ? threads * tiling.width * (plan.in_double ? 8 : 4) : 0;
  RowArgs args = {plan, 1.0 / plan.length, tiling, partials};
  RowNormPlan& in_bytes = args.plan;
  for (RowOperand* operand :
       {&in_bytes.x, &in_bytes.residual, &in_bytes.sum, &in_bytes.out, &in_bytes.weight,
        &in_bytes.bias, &in_bytes.grad, &in_bytes.sum_grad, &in_bytes.dx}) {
    operand->row *= size_of(operand->dtype), operand->column *= size_of(operand->dtype);
  }
  return launch(row_kernel_for(plan.grad.data != nullptr, tiling, plan.in_double), args,
                {static_cast<uint32_t>(tiling.blocks), threads, shared_bytes}, stream);
}

}  // namespace ne::cuda
