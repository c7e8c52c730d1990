// Packs a plan and its tiling into the register tile kernel's arguments, and launches it.
#include <algorithm>

#include "cuda/lp_norm/register_tile_args.h"

namespace ne::cuda {
namespace {

void pack_dims(LpNormDims& dims, const Geometry& geometry) {
  dims.rank = geometry.rank;
  dims.count = geometry.numel();
  std::copy_n(geometry.sizes.begin(), geometry.rank, dims.sizes);
  for (size_t i = 0; i < geometry.operands.size(); ++i) {
    std::copy_n(geometry.operands[i].strides.begin(), geometry.rank, dims.strides[i]);
  }
}

void pack_weight(RegisterTileArgs& args, const LpNormPlan& plan, int along) {
  const Operand& weight = plan.summed.operands[LpNormPlan::kWeight];
  const int64_t row = plan.summed.sizes[0];
  args.weight = weight.data;
  args.weight_has_x_type = weight.dtype == plan.dtype();
  args.weight_jumps[0] = weight.strides[0];
  if (plan.summed.rank == 2 && row <= INT32_MAX) {
    args.weight_jumps[1] = weight.strides[1] - row * weight.strides[0];
    args.by_weight_row = Divider::by(row);
  }
  args.weight_in_vectors = plan.summed.uniform_dims(weight) == plan.summed.rank &&
                           (along == 1 || (weight.strides[0] == 1 &&
                                           reinterpret_cast<uintptr_t>(weight.data) % 16 == 0));
}

}  // namespace

cudaError_t launch_register_tile(const LpNormPlan& plan, const RegisterTiling& tiling,
                                 LpNormPass pass, void* sums, Stream stream) {
  RegisterTileArgs args = {};
  args.x = plan.kept.operands[LpNormPlan::kX].data;
  args.out = plan.kept.operands[LpNormPlan::kOut].data;
  args.sums = sums;
  args.weight_number = plan.weight_number;
  args.p = plan.p;
  args.eps = plan.eps, args.eps_form = plan.eps_form;
  args.pass = pass;
  args.rows = tiling.rows;
  args.spans_warps = tiling.splits > 1 || tiling.lanes > (tiling.rows ? kWarp : 1);
  args.lanes_log2 = __builtin_ctz(tiling.lanes);
  args.slots_log2 = __builtin_ctz(tiling.slots);
  args.items = tiling.items;
  args.splits = tiling.splits;
  pack_dims(args.kept, plan.kept);
  pack_dims(args.summed, plan.summed);
  if (plan.has_weight_tensor()) pack_weight(args, plan, tiling.rows ? tiling.width : 1);

  const int64_t sums_in_tile = tiling.slots * tiling.groups * (tiling.rows ? 1 : tiling.width);
  const int64_t blocks = ceil_div(args.kept.count, sums_in_tile) * tiling.splits;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  const uint32_t threads = tiling.lanes * tiling.slots;
  const uint32_t cluster_blocks = pass == LpNormPass::kWhole ? args.splits : 1;
  // Shared memory has a row of factors, and a row of sums for each warp and for each block.
  const uint32_t shared_rows = args.spans_warps ? 1 + threads / kWarp + cluster_blocks : 0;
  const uint32_t shared_bytes = shared_rows * sums_in_tile * std::max(size_of(plan.dtype()), 4);
  return launch(register_tile_kernel_for(plan.dtype(), tiling), args,
                {static_cast<uint32_t>(blocks), threads, shared_bytes, cluster_blocks}, stream);
}

}  // namespace ne::cuda
