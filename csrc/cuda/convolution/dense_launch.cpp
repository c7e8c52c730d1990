// Lists the tilings that can run a dense convolution, and launches one.
#include <algorithm>
#include <iterator>

#include "cuda/convolution/dense_shape.h"

namespace ne::cuda {
namespace {

bool has_aligned_rows(const ConvolutionPlan& plan) {
  const int32_t size = size_of(plan.dtype);
  const uintptr_t all = reinterpret_cast<uintptr_t>(plan.x) | reinterpret_cast<uintptr_t>(plan.weight) |
                        plan.channels * size | plan.sample_stride | plan.down.x_stride |
                        plan.across.x_stride;
  return plan.channel_stride == size && all % 16 == 0;
}

bool can_gather_along(const ConvolutionAxis& axis) {
  const bool is_padded =
      axis.padding > 0 || (axis.out_size - 1) * axis.stride + axis.size > axis.x_size;
  return axis.dilation == 1 && (axis.size <= kLargestGatheredSide || !is_padded);
}

}  // namespace

DenseShape::DenseShape(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
                       const ConvolutionDevice& device)
    : variant(tuning::convolution::kDenseVariants[tiling.variant]),
      chunks(ceil_div(plan.filter_bytes(), kChunkBytes)) {
  using tuning::convolution::Loader;
  const int64_t warp_sums = variant.tall * variant.wide * kWarp * 16;  // in bytes
  pixels = 16 * variant.tall, filters = 8 * variant.wide;
  warps = variant.warps_down * variant.warps_across;
  if (variant.loader != Loader::kDirect) pixels *= variant.warps_down;
  filters *= variant.loader == Loader::kDirect   ? 1
             : variant.loader == Loader::kStaged ? variant.warps_across
                                                 : tiling.group;
  rows = ceil_div(plan.pixels(), pixels), columns = ceil_div(plan.filters, filters);
  if (variant.loader == Loader::kDirect) {
    warps = tiling.splits * tiling.group, blocks = ceil_div(rows * columns, tiling.group);
    shared_bytes = tiling.splits > 1 ? warps * warp_sums : 0;
  } else if (variant.loader == Loader::kStaged) {
    blocks = rows * columns * tiling.splits;
    const int64_t stages = tiling.splits > 1 ? variant.ahead
                                             : std::min<int64_t>(variant.ahead, ceil_div(chunks, 2));
    shared_bytes = stages * (pixels + filters) * kStageBytes + (tiling.splits > 1) * warps * warp_sums;
  } else {
    const int64_t table = variant.loader == Loader::kGathering ? 8 / size_of(plan.dtype) : 0;
    shared_bytes = (filters + table) * chunks * kChunkBytes;
    // Every block is resident from the start, and all walk about equally far.
    const int64_t fitting = std::clamp<int64_t>(
        tuning::convolution::kSharedBytesOfAMultiprocessor / shared_bytes, 1, variant.blocks);
    const int64_t walkers = std::max<int64_t>(fitting * device.multiprocessors / columns, 1);
    blocks = ceil_div(rows, ceil_div(rows, walkers)) * columns;
  }
}

std::vector<ConvolutionTiling> dense_tilings(const ConvolutionPlan& plan,
                                             const ConvolutionDevice& device) {
  using namespace tuning::convolution;
  std::vector<ConvolutionTiling> tilings;
  const bool is_old = device.architecture < 80, is_aligned = has_aligned_rows(plan);
  const bool gathers = !is_aligned && !plan.prologue.exists && can_gather_along(plan.down) &&
                       can_gather_along(plan.across);
  if (is_old && plan.dtype != DType::kFloat16) return tilings;
  const int64_t chunks = ceil_div(plan.filter_bytes(), kChunkBytes);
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
  if (shape.shared_bytes + is_staged > kMaxSharedBytes) {
    cudaFuncSetAttribute(kernel.address, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         kMostConvolutionSharedBytes);
  }
  return launch(kernel, args,
                {uint32_t(shape.blocks), uint32_t(shape.warps * kWarp), uint32_t(shape.shared_bytes),
                 is_staged ? args.splits : 1, /*starts_early=*/true},
                stream);
}

}  // namespace ne::cuda
