// Divides a pooling among threads and blocks, and launches it.
#include <algorithm>

#include "cuda/pooling/pooling.h"
#include "cuda/tuning.h"

namespace ne::cuda {

cudaError_t launch_window_pool(const WindowPoolPlan& plan, Stream stream) {
  const uint32_t width = plan.is_backward ? plan.across.x_size : plan.across.out_size;
  const uint32_t height = plan.is_backward ? plan.down.x_size : plan.down.out_size;
  const uint32_t threads = plan.samples * height * width * plan.vectors;
  const uint32_t blocks = ceil_div(threads, tuning::kElementwiseThreads);
  return launch(
      window_pool_kernel_for(plan),
      {plan, threads, width, height, Divider::by(plan.vectors), Divider::by(width),
       Divider::by(height), Divider::by(plan.down.stride), Divider::by(plan.across.stride)},
      LaunchShape{blocks, tuning::kElementwiseThreads, 0}.early(), stream);
}

std::optional<cudaError_t> launch_map_mean(const MapMeanPlan& plan, int multiprocessors,
                                           int most_cluster_blocks, Stream stream) {
  using namespace tuning::map_mean;
  const uint32_t pixels = plan.pixels;
  uint32_t across = 1, cluster = 1;
  const uint32_t widest = pixels <= kFewPixels ? kWidestStrip : kUsualStrip;
  while (across < widest && across < uint32_t(plan.vectors)) across *= 2;
  const auto blocks = [&] { return plan.samples * ceil_div(plan.vectors, across) * cluster; };
  const auto steps = [&] { return ceil_div(pixels, kThreads / across * cluster * kLoads); };
  const bool is_cached = int64_t{16} * plan.samples * plan.vectors * pixels <= kCachedBytes;
  const auto has_room = [&] { return blocks() < kBlocksEach * multiprocessors; };
  while (is_cached && has_room() && across * 16 > kSectorBytes && pixels * across > kThreads)
    across /= 2;
  while (has_room() && steps() > 1 &&
         int(2 * cluster) <= std::min(most_cluster_blocks, kLargestCluster))
    cluster *= 2;
  if (steps() > (blocks() < multiprocessors ? kMostStepsOfFewBlocks : kMostSteps))
    return std::nullopt;
  const uint32_t strips = ceil_div(plan.vectors, across);
  return launch(map_mean_kernel_for(plan.dtype),
                {plan, across, strips, cluster, Divider::by(strips), 1.0f / pixels},
                LaunchShape{static_cast<uint32_t>(blocks()), kThreads, 0, cluster}.early(), stream);
}

}  // namespace ne::cuda
