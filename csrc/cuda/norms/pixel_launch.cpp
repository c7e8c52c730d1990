// Decides whether a pass of a batch norm suits the pixel kernels, and launches it.
#include <algorithm>

#include "cuda/common/direct.h"
#include "cuda/norms/pixel_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

bool suits_pixel_kernels(const ChannelNormPlan& plan, ChannelPass pass) {
  const int64_t size = size_of(plan.x.dtype);
  const auto is_matrix = [&](const MapOperand* map) {
    const bool is_even = plan.samples == 1 || map->sample == plan.pixels * map->pixel;
    return map->data == nullptr ||
           (map->dtype == plan.x.dtype && map->channel == 1 && map->pixel * size <= UINT32_MAX &&
            (reinterpret_cast<uintptr_t>(map->data) | map->pixel * size) % 16 == 0 &&
            (is_even || (map == &plan.second_grad && map->sample * size % 16 == 0)));
  };
  const auto maps = ChannelNormPlan::maps_of(plan);
  const bool ends_plainly = plan.sum_activation.is_identity() && plan.dresidual.data == nullptr;
  return prefers_direct_kernels && plan.across_samples && !plan.in_double &&
         plan.channels * size % 16 == 0 && plan.samples * plan.pixels < 1 << 30 &&
         plan.channels < 1 << 16 && std::all_of(maps.begin(), maps.end(), is_matrix) &&
         PixelActivations::has(plan.activation.kind) &&
         (plan.sum_activation.is_identity() || plan.sum_activation.kind == ActivationKind::kRelu) &&
         (pass == ChannelPass::kNormalize || !plan.uses_running) &&
         (pass != ChannelPass::kInputGradient || ends_plainly);
}

}  // namespace

std::optional<PixelTiling> tile_by_pixels(const ChannelNormPlan& plan, ChannelPass pass,
                                          int multiprocessors) {
  if (!suits_pixel_kernels(plan, pass)) return std::nullopt;
  constexpr int kThreads = tuning::kPixelThreads;
  PixelTiling tiling = {uint32_t(plan.samples * plan.pixels),
                        uint32_t(plan.channels * size_of(plan.x.dtype) / 16)};
  // A tile is whole sectors wide, and narrower only if that leaves clearly fewer threads idle.
  const auto busy = [&](uint32_t across) {
    return double(tiling.vectors) / ceil_div(tiling.vectors, across) * (kThreads / across);
  };
  const bool is_one_tile = tiling.vectors <= tuning::kPixelVectors ||
                           (tiling.vectors <= kWarp && tiling.vectors % 4 != 0);
  tiling.across = is_one_tile ? tiling.vectors : tuning::kPixelVectors;
  for (uint32_t across = tiling.across; !is_one_tile && across >= tuning::kPixelVectors / 2;
       across -= 2) {
    if (busy(across) > 1.04 * busy(tiling.across)) tiling.across = across;
  }
  tiling.down = kThreads / tiling.across, tiling.tiles = ceil_div(tiling.vectors, tiling.across);
  const int64_t steps = ceil_div(tiling.rows, tiling.down);
  const int64_t wave = multiprocessors * tuning::pixel_blocks(is_backward(pass));
  const int64_t waves = ceil_div(steps * tiling.tiles, wave * tuning::kMostPixelRows);
  tiling.splits = std::clamp<int64_t>(waves * wave / tiling.tiles, 1,
                                      ceil_div(steps, tuning::kFewestPixelRows));
  return tiling;
}

cudaError_t launch_channel_pass(const ChannelNormPlan& plan, ChannelPass pass,
                                const PixelTiling& tiling, SumPair* partials, Stream stream) {
  const int64_t size = size_of(plan.x.dtype);
  const auto matrix = [&](const MapOperand& map) {
    return PixelMap{map.data, uint32_t(map.pixel * size)};
  };
  PixelArgs args = {tiling, Divider::by(tiling.across), Divider::by(tiling.tiles),
                    Divider::by(plan.pixels), matrix(plan.x)};
  args.activation = narrowed<float>(plan.activation);
  args.ends_in_relu = !plan.sum_activation.is_identity();
  args.affines = static_cast<const CellAffine<float>*>(plan.affines);
  args.slopes = static_cast<const CellSlope<float>*>(plan.slopes), args.partials = partials;
  if (is_backward(pass)) {
    args.grad = matrix(plan.grad), args.second_grad = matrix(plan.second_grad);
    args.sample_jump = (plan.second_grad.sample - plan.pixels * plan.second_grad.pixel) * size;
  }
  bool joins = args.second_grad.data != nullptr;
  if (pass == ChannelPass::kNormalize) {
    args.other = matrix(plan.residual), args.result = matrix(plan.out), joins = args.ends_in_relu;
  } else if (pass == ChannelPass::kGradientSums) {
    args.other = matrix(plan.out), args.result = matrix(plan.dresidual);
    joins |= args.result.data != nullptr;
  } else if (pass == ChannelPass::kInputGradient) {
    args.other = matrix(plan.direct_dx), args.result = matrix(plan.dx);
  }
  // Those that write a map read theirs before they wait, as launch_groups allows.
  const LaunchShape shape = {tiling.tiles * tiling.splits, tuning::kPixelThreads, 0};
  const auto kernel = pixel_kernel_for(plan.x.dtype, pass, joins || args.other.data != nullptr);
  if (const cudaError_t status = launch(kernel, args, shape.early(), stream)) return status;
  return is_summing(pass) ? launch_groups(plan, pass, partials, tiling.splits, stream)
                          : cudaSuccess;
}

}  // namespace ne::cuda
