// Divides a depthwise convolution, or the squeeze behind it, among threads, and launches it.
#include <algorithm>

#include "cuda/convolution/convolution.h"
#include "cuda/tuning.h"
#include "plan/geometry.h"

namespace ne::cuda {

std::vector<ConvolutionTiling> depthwise_tilings(const ConvolutionPlan& plan) {
  const ConvolutionAxis &down = plan.down, &across = plan.across;
  const uintptr_t all = reinterpret_cast<uintptr_t>(plan.x) | reinterpret_cast<uintptr_t>(plan.weight) |
                        plan.sample_stride | down.x_stride | across.x_stride;
  if (all % 16 != 0 || plan.channel_stride != size_of(plan.dtype) || plan.prologue.exists ||
      down.size != across.size || (down.size != 3 && down.size != 5 && down.size != 7) ||
      down.stride != across.stride || down.stride > 2 || down.dilation * across.dilation > 1) {
    return {};
  }
  std::vector<ConvolutionTiling> tilings = {{false, 1, 64}, {false, 1, 128}, {false, 1, 256}};
  for (int rows = down.out_size; true; rows = ceil_div(rows, 2)) {
    tilings.push_back({true, rows, 0}), tilings.push_back({true, rows, 3});
    if (rows == 1) return tilings;
  }
}

std::optional<ConvolutionTiling> choose_depthwise(const ConvolutionPlan& plan,
                                                  const ConvolutionDevice& device) {
  const auto all = depthwise_tilings(plan);
  return all.empty() ? std::nullopt : std::optional(all[0]);
}

DepthwiseArgs depthwise_args(const ConvolutionPlan& plan, const ConvolutionTiling& tiling) {
  using namespace tuning::convolution;
  const bool walks = tiling.variant;
  const int threads = walks ? depthwise_threads(walks) : tiling.group;
  const int vector_bytes = depthwise_channels(plan.down.size, walks) * size_of(plan.dtype);
  const int64_t all_vectors = plan.channels * size_of(plan.dtype) / vector_bytes;
  DepthwiseArgs args = {plan};
  args.rows = tiling.splits, args.steps_ahead = tiling.group;
  args.strips_across =
      ceil_div(plan.across.out_size, depthwise_columns(plan.down.size, plan.down.stride, walks));
  const int64_t all_strips = ceil_div(plan.down.out_size, args.rows) * args.strips_across;
  // The block's shape leaves the fewest threads idle, but each piece of a pixel costs a little too.
  double least = 0;
  for (int64_t bytes = 16; bytes <= std::min<int64_t>(all_vectors, 64) * vector_bytes; bytes += 16) {
    const int64_t vectors = bytes / vector_bytes, strips = std::min(threads / vectors, all_strips);
    const int64_t groups = ceil_div(all_vectors, vectors), parts = ceil_div(all_strips, strips);
    const double edges = groups == 1 ? 0 : bytes % kSectorBytes == 0 ? 16 : 48;
    const double cost = groups * parts * round_up(vectors * strips, kWarp) * (1 + edges / bytes);
    if (least > 0 && cost >= least) continue;
    least = cost, args.vectors = vectors, args.strips = strips;
    args.groups = groups, args.parts = parts;
  }
  args.by_vectors = Divider::by(args.vectors), args.by_groups = Divider::by(args.groups);
  args.by_parts = Divider::by(args.parts), args.by_strips_across = Divider::by(args.strips_across);
  return args;
}

cudaError_t launch_depthwise(const DepthwiseArgs& args, const ConvolutionTiling& tiling,
                             Stream stream) {
  const ConvolutionPlan& plan = args.plan;
  const Kernel<DepthwiseArgs> kernel = visit_convolution_kernels(plan.dtype, [&](auto all) {
    return all.depthwise(plan.down.size, plan.down.stride, tiling.variant);
  });
  const uint32_t channels =
      args.vectors * tuning::convolution::depthwise_channels(plan.down.size, tiling.variant);
  return launch(kernel, args,
                LaunchShape{plan.samples * args.parts * args.groups,
                            uint32_t(round_up(args.vectors * args.strips, kWarp)),
                            uint32_t(channels * plan.filter_bytes())}
                    .early(),
                stream);
}

cudaError_t launch_squeeze(const SqueezePlan& plan, Stream stream) {
  using namespace tuning::convolution;
  const uint32_t columns = ceil_div(plan.filters, kSqueezeThreads / kWarp);
  const uint32_t teams = std::clamp<int64_t>(ceil_div(plan.parts, kPartsOfASqueezingThread), 1,
                                             std::max(kSqueezeThreads / (plan.channels / 4), 1));
  return launch(visit_convolution_kernels(plan.dtype, [](auto all) { return all.squeeze(); }),
                {plan, columns, teams, Divider::by(columns)},
                LaunchShape{plan.samples * columns, kSqueezeThreads, teams * plan.channels * 4}.early(),
                stream);
}

}  // namespace ne::cuda
