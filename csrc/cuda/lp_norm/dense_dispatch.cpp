// Chooses between the two kernels for dense tensors of odd sizes.
#include "cuda/lp_norm/shared_tile_args.h"
#include "cuda/lp_norm/unaligned_nchw_args.h"

namespace ne::cuda {
namespace {

std::optional<DenseLpNorm> as_dense(const LpNormPlan& plan) {
  const Geometry &kept = plan.kept, &summed = plan.summed;
  const bool rows = plan.sums_rows();
  const int64_t channels = summed.sizes[0], pixels = rows ? 1 : kept.sizes[0];
  const int sample_dim = rows ? 0 : 1;
  const auto is_dense = [&](int i) {
    const Operand& operand = kept.operands[i];
    return reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 &&
           summed.operands[i].strides[0] == pixels && (rows || operand.strides[0] == 1) &&
           (kept.numel() == pixels || operand.strides[sample_dim] == channels * pixels);
  };
  if (!is_tuned(plan.dtype()) || summed.rank > 1 || kept.rank > sample_dim + 1 ||
      channels * pixels > INT32_MAX / 2 || !is_dense(LpNormPlan::kX) ||
      !is_dense(LpNormPlan::kOut)) {
    return std::nullopt;
  }
  DenseLpNorm norm = {kept.operands[LpNormPlan::kX].data, kept.operands[LpNormPlan::kOut].data};
  norm.dtype = plan.dtype();
  if (plan.has_weight_tensor()) {
    const Operand& weight = summed.operands[LpNormPlan::kWeight];
    norm.weight = weight.data;
    norm.weight_has_x_type = weight.dtype == plan.dtype();
    norm.weight_step = weight.strides[0];
  }
  norm.weight_number = plan.weight_number, norm.p = plan.p, norm.eps = plan.eps;
  norm.eps_form = plan.eps_form;
  norm.samples = kept.numel() / pixels, norm.channels = channels, norm.pixels = pixels;
  return norm;
}

template <class Args>
cudaError_t launch_dense(Kernel<Args> kernel, const DenseLpNormLaunch<Args>& tiled, Stream stream) {
  if (tiled.shape.shared_bytes > most_shared_bytes(1))
    allow_shared_bytes(kernel, kMaxClusterSharedBytes);
  return launch(kernel, tiled.args, tiled.shape, stream);
}

}  // namespace

std::optional<cudaError_t> launch_if_dense(const LpNormPlan& plan, const RegisterTiling& tiling,
                                           int most_blocks, Stream stream) {
  const DType dtype = plan.dtype();
  if (tiling.path != LpNormPath::kTuned || tiling.width * size_of(dtype) == 16) return std::nullopt;
  const std::optional<DenseLpNorm> norm = as_dense(plan);
  if (!norm) return std::nullopt;
  if (const auto tiled = tile_joined_rows(*norm, most_blocks))
    return launch_dense(unaligned_nchw_kernel_for(dtype), *tiled, stream);
  // Even vectors of 8 bytes make the register tile faster than the choices that remain.
  if (tiling.width > 1) return std::nullopt;
  if (const auto tiled = tile_windows(*norm, most_blocks))
    return launch_dense(unaligned_nchw_kernel_for(dtype), *tiled, stream);
  if (const auto tiled = tile_in_shared_memory(*norm, most_blocks))
    return launch_dense(shared_tile_kernel_for(dtype), *tiled, stream);
  return std::nullopt;
}

}  // namespace ne::cuda
