// Divides a layer or RMS norm among threads and blocks, and launches it.
#include <algorithm>

#include "cuda/norms/args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

template <class Plan>
auto row_operands(Plan& plan) {
  return std::array{&plan.x,        &plan.residual, &plan.sum,    &plan.out, &plan.grad,
                    &plan.sum_grad, &plan.dx,       &plan.weight, &plan.bias};
}

bool has_vectors(const RowNormPlan& plan, int width) {
  const auto suits = [&](const RowOperand* operand) {
    // The parameters come from the cache when they are used, so they may take two loads.
    const int most_bytes = operand == &plan.weight || operand == &plan.bias ? 32 : 16;
    const int bytes = width * size_of(operand->dtype);
    return operand->data == nullptr ||
           (bytes <= most_bytes && operand->column == 1 && operand->row % width == 0 &&
            reinterpret_cast<uintptr_t>(operand->data) % std::min(bytes, 16) == 0);
  };
  const auto operands = row_operands(plan);
  return !plan.in_double && plan.length % width == 0 &&
         std::all_of(operands.begin(), operands.end(), suits);
}

// Whether a block's registers hold a row, and 32 bits hold the number of rows and their strides.
bool is_held(const RowNormPlan& plan, int width) {
  const auto operands = row_operands(plan);
  const auto is_near = [](const RowOperand* operand) { return operand->row < (1 << 29); };
  return !plan.in_double &&
         plan.length <= width * tuning::row_items(width) * tuning::kRowMaxThreads &&
         plan.rows < (1 << 30) && std::all_of(operands.begin(), operands.end(), is_near);
}

}  // namespace

RowTiling tile_by_rows(const RowNormPlan& plan, int multiprocessors) {
  constexpr int kMostThreads = tuning::kRowMaxThreads;
  RowTiling tiling = {is_held(plan, 8) && has_vectors(plan, 8) ? 8 : has_vectors(plan, 4) ? 4 : 1};
  const int64_t needed = ceil_div(plan.length / tiling.width, tuning::row_items(tiling.width));
  tiling.lanes = 1;
  while (tiling.lanes < needed && tiling.lanes < kWarp) tiling.lanes *= 2;
  if (needed > kWarp) tiling.lanes = std::min<int64_t>(round_up(needed, kWarp), kMostThreads);
  tiling.is_chunked = !is_held(plan, tiling.width);
  tiling.chunks = ceil_div(needed, tiling.lanes);

  // A backward block leaves partial sums as long as a row, so those blocks are few and live long.
  const bool is_backward = plan.grad.data != nullptr;
  tiling.teams =
      tiling.lanes > kWarp ? 1 : (is_backward ? kMostThreads : tuning::kRowThreads) / tiling.lanes;
  const int64_t resident = multiprocessors * (kMostThreads / (tiling.lanes * tiling.teams));
  tiling.blocks =
      std::min<int64_t>(ceil_div(plan.rows, tiling.teams), is_backward ? resident : INT32_MAX);
  return tiling;
}

cudaError_t launch_row_norm(const RowNormPlan& plan, const RowTiling& tiling, void* partials,
                            Stream stream) {
  RowArgs args = {plan, 1.0 / plan.length, tiling, partials};
  for (RowOperand* operand : row_operands(args.plan)) {
    operand->row *= size_of(operand->dtype), operand->column *= size_of(operand->dtype);
  }
  const uint32_t threads = tiling.lanes * tiling.teams;
  const uint32_t shared_bytes = partials ? threads * tiling.width * (plan.in_double ? 8 : 4) : 0;
  return launch(row_kernel_for(plan, tiling), args,
                {static_cast<uint32_t>(tiling.blocks), threads, shared_bytes, 1,
                 /*starts_early=*/plan.grad.data == nullptr},
                stream);
}

}  // namespace ne::cuda
