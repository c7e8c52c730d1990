// Divides a depthwise convolution, or the squeeze behind it, among threads, and launches it.
#include <algorithm>

#include "cuda/convolution/convolution.h"
#include "cuda/convolution/tuning.h"
#include "plan/geometry.h"

namespace ne::cuda {

namespace {

using tuning::convolution::depthwise_variant;
using tuning::convolution::DepthwiseVariant;

bool has_depthwise_kernel(const ConvolutionPlan& plan) {
  const ConvolutionAxis &down = plan.down, &across = plan.across;
  const uintptr_t all = reinterpret_cast<uintptr_t>(plan.x) |
                        reinterpret_cast<uintptr_t>(plan.weight) | plan.sample_stride |
                        down.x_stride | across.x_stride;
  return all % 16 == 0 && plan.channel_stride == size_of(plan.dtype) && !plan.prologue.exists &&
         down.size == across.size && (down.size == 3 || down.size == 5 || down.size == 7) &&
         down.stride == across.stride && down.stride <= 2 && down.dilation * across.dilation == 1 &&
         (!plan.is_transposed || std::max(down.padding, across.padding) < down.size);
}

ConvolutionAxis walked(const ConvolutionPlan& plan, const ConvolutionAxis& axis) {
  return plan.is_transposed ? axis.of_phases() : axis;
}

// Walks of all rows, of half of them, and so on.
std::vector<ConvolutionTiling> walks_of(const ConvolutionPlan& plan, int form) {
  std::vector<ConvolutionTiling> tilings;
  for (int rows = walked(plan, plan.down).out_size; true; rows = ceil_div(rows, 2)) {
    tilings.push_back(
        {form, rows, depthwise_variant(plan.down.size, plan.down.stride, form).threads});
    if (rows == 1) return tilings;
  }
}

// A short walk loads more rows twice, and a long one may leave multiprocessors idle.
ConvolutionTiling fastest_walk(const ConvolutionPlan& plan, int form,
                               const ConvolutionDevice& device) {
  using namespace tuning::convolution;
  const int size = plan.down.size, stride = plan.down.stride;
  const int height = walked(plan, plan.down).out_size, width = walked(plan, plan.across).out_size;
  const DepthwiseVariant walker = depthwise_variant(size, stride, form);
  const auto steps = [&](const ConvolutionTiling& tiling) {
    const int64_t threads = ceil_div(height, tiling.splits) * plan.samples * plan.channels /
                            walker.channels * ceil_div(width, walker.columns);
    const int shared_rows = (tiling.splits < height) * (ceil_div(size, stride) - 1);
    return ceil_div(threads, device.multiprocessors * walker.blocks * walker.threads) *
           (tiling.splits + shared_rows + (form == kWalking ? 1 : kStepsToStart));
  };
  const std::vector<ConvolutionTiling> all = walks_of(plan, form);
  return *std::min_element(all.begin(), all.end(),
                           [&](const auto& a, const auto& b) { return steps(a) < steps(b); });
}

}  // namespace

std::vector<ConvolutionTiling> depthwise_tilings(const ConvolutionPlan& plan) {
  using namespace tuning::convolution;
  if (!has_depthwise_kernel(plan)) return {};
  const int size = plan.down.size, stride = plan.down.stride;
  if (plan.is_transposed && stride == 2) return walks_of(plan, kPhases);
  std::vector<ConvolutionTiling> tilings = {{kNarrow, 1, 256}};
  if (has_depthwise_form(size, stride, kWide))
    tilings.insert(tilings.end(), {{kWide, 1, 128}, {kWide, 1, 256}});
  if (has_depthwise_form(size, stride, kWalking)) {
    for (const ConvolutionTiling& walk : walks_of(plan, kWalking)) tilings.push_back(walk);
  }
  return tilings;
}

std::optional<ConvolutionTiling> choose_depthwise(const ConvolutionPlan& plan,
                                                  const ConvolutionDevice& device) {
  using namespace tuning::convolution;
  const std::vector<ConvolutionTiling> all = depthwise_tilings(plan);
  if (all.empty()) return std::nullopt;
  if (all.back().variant == kPhases) return fastest_walk(plan, kPhases, device);
  const int size = plan.down.size, stride = plan.down.stride;
  const int64_t results = plan.pixels() * plan.channels / device.multiprocessors;
  if (all.back().variant != kWalking || results < fewest_walking_results(size, stride) ||
      (size == 3 && plan.dtype == DType::kFloat32)) {
    if (results <= kMostNarrowResults || !has_depthwise_form(size, stride, kWide)) return all[0];
    // A narrow map needs a larger block to share its weights.
    return all[size == 3 && plan.across.out_size > 20 ? 1 : 2];
  }
  return fastest_walk(plan, kWalking, device);
}

std::optional<ConvolutionTiling> choose_tap_sums(const ConvolutionPlan& plan,
                                                 const ConvolutionDevice& device) {
  if (!has_depthwise_kernel(plan)) return std::nullopt;
  return fastest_walk(plan, tuning::convolution::kTapSums, device);
}

DepthwiseArgs depthwise_args(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
                             const ConvolutionDevice& device) {
  using namespace tuning::convolution;
  const DepthwiseVariant variant =
      depthwise_variant(plan.down.size, plan.down.stride, tiling.variant);
  const bool sums_taps = tiling.variant == kTapSums;
  const int vector_bytes = variant.channels * size_of(plan.dtype);
  const int64_t all_vectors = plan.channels * size_of(plan.dtype) / vector_bytes;
  DepthwiseArgs args = {plan, walked(plan, plan.down), walked(plan, plan.across)};
  args.rows = tiling.splits;
  args.strips_across = ceil_div(args.across.out_size, variant.columns);
  args.sample_strips = ceil_div(args.down.out_size, args.rows) * args.strips_across;
  const int64_t all_strips = int64_t{args.sample_strips} * (sums_taps ? plan.samples : 1);
  // The block's shape leaves the fewest threads idle, but each piece of a pixel costs a little too.
  double least = 0;
  for (int64_t bytes = 16; bytes <= std::min<int64_t>(all_vectors, 64) * vector_bytes;
       bytes += 16) {
    const int64_t vectors = bytes / vector_bytes,
                  strips = std::min(tiling.group / vectors, all_strips);
    const int64_t groups = ceil_div(all_vectors, vectors), parts = ceil_div(all_strips, strips);
    const double edges = groups == 1 ? 0 : bytes % kSectorBytes == 0 ? 16 : 48;
    // The taps' sums fill the multiprocessors with blocks, whatever their size.
    const int64_t threads = sums_taps ? variant.threads : round_up(vectors * strips, kWarp);
    const double cost = groups * parts * threads * (1 + edges / bytes);
    if (least > 0 && cost >= least) continue;
    least = cost, args.vectors = vectors, args.strips = strips;
    args.groups = groups, args.parts = parts;
  }
  if (sums_taps) {
    // All blocks are resident from the start, and walk about equally many strips.
    const int64_t resident = std::max(device.multiprocessors * variant.blocks / args.groups, 1u);
    args.parts = ceil_div(args.parts, ceil_div(args.parts, resident));
  }
  args.by_vectors = Divider::by(args.vectors), args.by_groups = Divider::by(args.groups);
  args.by_parts = Divider::by(args.parts), args.by_strips_across = Divider::by(args.strips_across);
  args.by_sample_strips = Divider::by(args.sample_strips);
  return args;
}

cudaError_t launch_depthwise(const DepthwiseArgs& args, const ConvolutionTiling& tiling,
                             Stream stream) {
  const ConvolutionPlan& plan = args.plan;
  const int size = plan.down.size, stride = plan.down.stride;
  const Kernel<DepthwiseArgs> kernel = visit_convolution_kernels(
      plan.dtype, [&](auto all) { return all.depthwise(size, stride, tiling.variant); });
  const DepthwiseVariant variant = depthwise_variant(size, stride, tiling.variant);
  LaunchShape shape = {args.parts * args.groups,
                       uint32_t(round_up(args.vectors * args.strips, kWarp))};
  if (tiling.variant == tuning::convolution::kTapSums) {
    shape.shared_bytes = variant.threads * variant.channels * (size * size + 1) * 4;
    if (shape.shared_bytes > kMaxSharedBytes) allow_shared_bytes(kernel, shape.shared_bytes);
  } else {
    shape.blocks *= plan.samples;
    shape.shared_bytes = (args.vectors + 1) * variant.channels * size * size * 4;
  }
  return launch(kernel, args, shape.early(), stream);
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
