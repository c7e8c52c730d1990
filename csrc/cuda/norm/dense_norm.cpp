#include "cuda/norm/dense_norm.h"

namespace ne::cuda {

std::optional<DenseNorm> as_dense(const NormalizePlan& plan) {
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
      channels * pixels > INT32_MAX / 2 || !is_dense(NormalizePlan::kX) ||
      !is_dense(NormalizePlan::kOut)) {
    return std::nullopt;
  }
  DenseNorm norm = {kept.operands[NormalizePlan::kX].data, kept.operands[NormalizePlan::kOut].data};
  norm.dtype = plan.dtype();
  if (plan.has_weight_tensor()) {
    const Operand& weight = summed.operands[NormalizePlan::kWeight];
    norm.weight = weight.data;
    norm.weight_has_x_type = weight.dtype == plan.dtype();
    norm.weight_step = weight.strides[0];
  }
  norm.weight_number = plan.weight_number, norm.p = plan.p, norm.eps = plan.eps;
  norm.samples = kept.numel() / pixels, norm.channels = channels, norm.pixels = pixels;
  return norm;
}

}  // namespace ne::cuda
