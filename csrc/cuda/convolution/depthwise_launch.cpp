// Divides a depthwise convolution, or the squeeze behind it, among threads, and launches it.
#include <algorithm>

#include "cuda/convolution/convolution.h"
#include "cuda/convolution/tuning.h"
#include "plan/geometry.h"

namespace ne::cuda {

std::vector<ConvolutionTiling> depthwise_tilings(const ConvolutionPlan& plan) {
  const ConvolutionAxis &down = plan.down, &across = plan.across;
  const uintptr_t all = reinterpret_cast<uintptr_t>(plan.x) |
                        reinterpret_cast<uintptr_t>(plan.weight) | plan.sample_stride |
                        down.x_stride | across.x_stride;
  if (all % 16 != 0 || plan.channel_stride != size_of(plan.dtype) || plan.prologue.exists ||
      down.size != across.size || (down.size != 3 && down.size != 5 && down.size != 7) ||
      down.stride != across.stride || down.stride > 2 || down.dilation * across.dilation > 1) {
    return {};
  }
  using namespace tuning::convolution;
  std::vector<ConvolutionTiling> tilings = {{kNarrow, 1, 256}};
  if (has_depthwise_form(down.size, down.stride, kWide))
    tilings.insert(tilings.end(), {{kWide, 1, 128}, {kWide, 1, 256}});
  for (int rows = down.out_size; has_depthwise_form(down.size, down.stride, kWalking);
       rows = ceil_div(rows, 2)) {
    tilings.push_back(
        {kWalking, rows, depthwise_variant(down.size, down.stride, kWalking).threads});
    if (rows == 1) break;
  }
  return tilings;
}

std::optional<ConvolutionTiling> choose_depthwise(const ConvolutionPlan& plan,
                                                  const ConvolutionDevice& device) {
  using namespace tuning::convolution;
  const std::vector<ConvolutionTiling> all = depthwise_tilings(plan);
  if (all.empty()) return std::nullopt;
  const int size = plan.down.size, stride = plan.down.stride, height = plan.down.out_size;
  const int64_t results = plan.pixels() * plan.channels / device.multiprocessors;
  if (all.back().variant != kWalking || results < fewest_walking_results(size, stride) ||
      (size == 3 && plan.dtype == DType::kFloat32)) {
    if (results <= kMostNarrowResults || !has_depthwise_form(size, stride, kWide)) return all[0];
    // A narrow map needs a larger block to share its weights.
    return all[size == 3 && plan.across.out_size > 20 ? 1 : 2];
  }
  // A short walk loads more rows twice, and a long one may leave multiprocessors idle.
  const DepthwiseVariant walker = depthwise_variant(size, stride, kWalking);
  const auto steps = [&](const ConvolutionTiling& tiling) {
    if (tiling.variant != kWalking) return INT64_MAX;
    const int64_t threads = ceil_div(height, tiling.splits) * plan.samples * plan.channels /
                            walker.channels * ceil_div(plan.across.out_size, walker.columns);
    return ceil_div(threads, device.multiprocessors * walker.blocks * walker.threads) *
           (tiling.splits + (tiling.splits < height) * (ceil_div(size, stride) - 1) + 1);
  };
  return *std::min_element(all.begin(), all.end(),
                           [&](const auto& a, const auto& b) { return steps(a) < steps(b); });
}

DepthwiseArgs depthwise_args(const ConvolutionPlan& plan, const ConvolutionTiling& tiling) {
  using namespace tuning::convolution;
  const DepthwiseVariant variant =
      depthwise_variant(plan.down.size, plan.down.stride, tiling.variant);
  const int vector_bytes = variant.channels * size_of(plan.dtype);
  const int64_t all_vectors = plan.channels * size_of(plan.dtype) / vector_bytes;
  DepthwiseArgs args = {plan};
  args.rows = tiling.splits;
  args.strips_across = ceil_div(plan.across.out_size, variant.columns);
  const int64_t all_strips = ceil_div(plan.down.out_size, args.rows) * args.strips_across;
  // The block's shape leaves the fewest threads idle, but each piece of a pixel costs a little too.
  double least = 0;
  for (int64_t bytes = 16; bytes <= std::min<int64_t>(all_vectors, 64) * vector_bytes;
       bytes += 16) {
    const int64_t vectors = bytes / vector_bytes,
                  strips = std::min(tiling.group / vectors, all_strips);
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
      (args.vectors + 1) *
      tuning::convolution::depthwise_variant(plan.down.size, plan.down.stride, tiling.variant)
          .channels;
  return launch(kernel, args,
                LaunchShape{plan.samples * args.parts * args.groups,
                            uint32_t(round_up(args.vectors * args.strips, kWarp)),
                            channels * plan.down.size * plan.across.size * 4}
                    .early(),
                stream);
}

cudaError_t launch_squeeze(const SqueezePlan& plan, Stream stream) {
  using namespace tuning::convolution;
  const uint32_t columns = std::clamp<int64_t>(kMostSqueezeBlocks / plan.samples, 1,
                                               ceil_div(plan.filters, kSqueezeThreads / kWarp));
  const uint32_t teams = std::clamp<int64_t>(ceil_div(plan.parts, kPartsOfASqueezingThread), 1,
                                             std::max(kSqueezeThreads / (plan.channels / 4), 1));
  return launch(
      visit_convolution_kernels(plan.dtype, [](auto all) { return all.squeeze(); }),
      {plan, columns, teams, Divider::by(columns)},
      LaunchShape{plan.samples * columns, kSqueezeThreads, teams * plan.channels * 4}.early(),
      stream);
}

}  // namespace ne::cuda
