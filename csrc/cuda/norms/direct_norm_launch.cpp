// Decides whether a norm's forward pass suits a direct kernel, and launches it.
#include <algorithm>

#include "cuda/common/direct.h"
#include "cuda/norms/direct_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

// Packs the operands, and notes whether the kernel can read them all in vectors of `width`.
struct DirectPacker {
  DType dtype;
  int width;
  int64_t samples, rows;
  bool suits = is_tuned(dtype) && prefers_direct_kernels;
  DType parameter_dtype = dtype;

  bool is_aligned(const char* data, DType type) const {
    return reinterpret_cast<uintptr_t>(data) % std::min(width * size_of(type), 16) == 0;
  }

  DirectMap map(const MapOperand& map) {
    if (map.data == nullptr) return {};
    const int64_t sample = samples > 1 ? map.sample * size_of(dtype) : 0;
    const int64_t row = rows > 1 ? map.pixel * size_of(dtype) : 0;
    suits = suits && map.dtype == dtype && map.channel == 1 && is_aligned(map.data, dtype) &&
            (sample | row) % (width * size_of(dtype)) == 0 && std::max(sample, row) <= UINT32_MAX;
    return {map.data, {static_cast<uint32_t>(sample), static_cast<uint32_t>(row)}};
  }

  DirectMap map(const RowOperand& rows) {
    return map(MapOperand{rows.data, rows.dtype, 0, rows.column, rows.row});
  }

  DirectParameters parameters(const VectorOperand& weight, const VectorOperand& bias) {
    parameter_dtype = weight.data ? weight.dtype : bias.data ? bias.dtype : dtype;
    for (const VectorOperand& vector : {weight, bias}) {
      suits = suits &&
              (vector.data == nullptr || (vector.dtype == parameter_dtype && vector.stride == 1 &&
                                          is_aligned(vector.data, vector.dtype)));
    }
    suits = suits && (parameter_dtype == dtype || parameter_dtype == DType::kFloat32);
    return {weight.data, bias.data};
  }
};

}  // namespace

std::optional<cudaError_t> launch_if_direct(const RowNormPlan& plan, Stream stream) {
  DirectPacker packer = {plan.x.dtype, 16 / size_of(plan.x.dtype), 1, plan.rows};
  DirectRowArgs args = {packer.map(plan.x), packer.map(plan.residual), packer.map(plan.sum),
                        packer.map(plan.out),
                        packer.parameters({plan.weight.data, plan.weight.dtype, plan.weight.column},
                                          {plan.bias.data, plan.bias.dtype, plan.bias.column})};
  const int64_t vectors = plan.length / packer.width, threads = round_up(vectors, kWarp);
  if (!packer.suits || plan.in_double || plan.grad.data != nullptr ||
      plan.length % packer.width != 0 || threads > tuning::kDirectNormThreads ||
      plan.rows * threads > tuning::kMostDirectNormThreads) {
    return std::nullopt;
  }
  args.rows = plan.rows, args.vectors = vectors, args.row_threads = threads;
  args.block_rows = ceil_div(tuning::kRowThreads, threads);
  args.by_row_threads = Divider::by(threads);
  args.eps = plan.eps, args.subtracts_mean = plan.subtracts_mean;
  const uint32_t blocks = ceil_div(plan.rows, args.block_rows);
  return launch(direct_row_kernel_for(packer.dtype, packer.parameter_dtype), args,
                LaunchShape{blocks, args.block_rows * args.row_threads, 0}.early(), stream);
}

std::optional<cudaError_t> launch_if_direct(const ChannelNormPlan& plan, int most_cluster_blocks,
                                            Stream stream) {
  constexpr int kThreads = tuning::kDirectNormThreads;
  DirectPacker packer = {plan.x.dtype, 16 / size_of(plan.x.dtype), plan.samples, plan.pixels};
  while (plan.group_size % packer.width != 0) packer.width /= 2;
  DirectGroupArgs args = {packer.map(plan.x), packer.map(plan.residual), packer.map(plan.out),
                          packer.parameters(plan.weight, plan.bias)};
  args.adds_last = !plan.activation.is_identity();
  args.activation = narrowed<float>(args.adds_last ? plan.activation : plan.sum_activation);
  const int64_t across = plan.group_size / packer.width;
  const int64_t down = ceil_div(plan.pixels, tuning::kDirectGroupItems);
  const int64_t blocks = ceil_div(across * down, kThreads);
  if (!packer.suits || plan.across_samples || plan.in_double || packer.width == 1 ||
      plan.addend.data != nullptr || (args.adds_last && !plan.sum_activation.is_identity()) ||
      args.activation.kind == ActivationKind::kPower ||
      blocks > std::min(most_cluster_blocks, tuning::kMostDirectGroupWarps * kWarp / kThreads) ||
      plan.groups() * across * down > tuning::kMostDirectNormThreads) {
    return std::nullopt;
  }
  args.pixels = plan.pixels, args.across = across, args.down = down, args.cluster_blocks = blocks;
  args.sample_groups = plan.channels / plan.group_size;
  args.by_across = Divider::by(across), args.by_cluster_blocks = Divider::by(blocks);
  args.by_sample_groups = Divider::by(args.sample_groups);
  args.eps = plan.eps;
  args.affines = static_cast<CellAffine<float>*>(plan.affines);
  args.inverse_deviations = static_cast<float*>(plan.inverse_deviations);
  const uint32_t threads = round_up(ceil_div(across * down, blocks), kWarp);
  return launch(
      direct_group_kernel_for(packer.dtype, packer.parameter_dtype, packer.width), args,
      LaunchShape{static_cast<uint32_t>(plan.groups() * blocks), threads, 0, args.cluster_blocks}
          .early(),
      stream);
}

}  // namespace ne::cuda
