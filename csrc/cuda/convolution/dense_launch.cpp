// Lists the tilings that can run a dense convolution, and launches one.
#include <algorithm>
#include <iterator>

#include "cuda/convolution/dense_shape.h"

namespace ne::cuda {
namespace {

bool has_aligned_rows(const ConvolutionPlan& plan) {
  const int32_t size = size_of(plan.dtype);
  const uintptr_t all = reinterpret_cast<uintptr_t>(plan.x) |
                        reinterpret_cast<uintptr_t>(plan.weight) | plan.channels * size |
                        plan.sample_stride | plan.down.x_stride | plan.across.x_stride;
  return plan.channel_stride == size && all % 16 == 0;
}

bool can_gather_along(const ConvolutionAxis& axis) {
  const bool is_padded =
      axis.padding > 0 || (axis.out_size - 1) * axis.stride + axis.size > axis.x_size;
  return axis.dilation == 1 && (axis.size <= kLargestGatheredSide || !is_padded);
}

}  // namespace

std::vector<ConvolutionTiling> dense_tilings(const ConvolutionPlan& plan,
                                             const ConvolutionDevice& device) {
  using namespace tuning::convolution;
  std::vector<ConvolutionTiling> tilings;
  const bool is_old = device.architecture < 80, is_aligned = has_aligned_rows(plan);
  const bool gathers = !is_aligned && !plan.prologue.exists && can_gather_along(plan.down) &&
                       can_gather_along(plan.across);
  if (is_old && plan.dtype != DType::kFloat16) return tilings;
  const int64_t chunks = ceil_div(plan.filter_bytes(), kChunkBytes);
  tilings.reserve(64);
  for (int index = 0; index < int(std::size(kDenseVariants)); ++index) {
    const DenseVariant& variant = kDenseVariants[index];
    const auto add = [&](int64_t splits, int64_t group) {
      const ConvolutionTiling tiling = {index, int(splits), int(group)};
      if (DenseShape(plan, tiling, device).shared_bytes <=
          (is_old ? kMaxSharedBytes : kMostConvolutionSharedBytes))
        tilings.push_back(tiling);
    };
    if (variant.loader == Loader::kGathering ? !gathers : !is_aligned) continue;
    if (variant.loader == Loader::kDirect) {
      for (int64_t most = 1, last = 0; most <= variant.warps_down; most += (most + 1) / 2) {
        if (most > 8) most = variant.warps_down;
        // Fewer warps may need no more turns.
        const int64_t turns = ceil_div(chunks, most * variant.ahead);
        const int64_t splits = ceil_div(chunks, turns * variant.ahead);
        if (splits > last) add(splits, ceil_div(kFewestDirectWarps, splits));
        if (splits > last && splits < kFewestDirectWarps) add(splits, 1);
        last = splits;
      }
    } else if (variant.loader == Loader::kStaged) {
      const int64_t most = std::min<int64_t>(
          {device.cluster_blocks, variant.warps_down * variant.warps_across, ceil_div(chunks, 2)});
      for (int splits = 1; splits <= most && !is_old; splits *= 2) add(splits, 1);
    } else {
      const int64_t slices = ceil_div(plan.filters, 8 * variant.wide);
      for (int64_t group = slices; true; group = ceil_div(group, 2)) {
        add(1, group);
        if (group == 1) break;
      }
    }
  }
  return tilings;
}

cudaError_t launch_convolution(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
                               const ConvolutionDevice& device, Stream stream) {
  const DenseShape shape(plan, tiling, device);
  const int32_t channel_bytes = plan.channels * size_of(plan.dtype);
  const DenseArgs args = {plan,
                          int32_t(plan.pixels()),
                          int32_t(plan.filter_bytes()),
                          channel_bytes,
                          uint32_t(tiling.splits),
                          uint32_t(tiling.group),
                          uint32_t(shape.columns),
                          Divider::by(tiling.splits),
                          Divider::by(shape.columns),
                          Divider::by(plan.across.out_size),
                          Divider::by(plan.down.out_size),
                          Divider::by(channel_bytes),
                          Divider::by(plan.across.size)};
  const Kernel<DenseArgs> kernel =
      visit_convolution_kernels(plan.dtype, [&](auto all) { return all.dense(tiling.variant); });
  const bool is_staged = shape.variant.loader == tuning::convolution::Loader::kStaged;
  // A staged kernel also has a few bytes of its own.
  if (shape.shared_bytes + is_staged * kStageBytes > kMaxSharedBytes)
    allow_shared_bytes(kernel, kMostConvolutionSharedBytes);
  return launch(kernel, args,
                {uint32_t(shape.blocks), uint32_t(shape.warps * kWarp),
                 uint32_t(shape.shared_bytes), is_staged ? args.splits : 1, /*starts_early=*/true},
                stream);
}

}  // namespace ne::cuda
