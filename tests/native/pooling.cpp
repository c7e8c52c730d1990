// The fake pooling kernels check that their threads cover the result.
#include "cuda/pooling/pooling.h"

#include "cuda/tuning.h"
#include "harness.h"

namespace {

void inspect_windows(const WindowPoolArgs& args) {
  CHECK(device.blocks * device.threads >= args.threads);
}

void inspect_means(const MapMeanArgs& args) {
  launched = std::to_string(args.across) + " wide in " + std::to_string(args.cluster_blocks);
  CHECK(args.strips == ceil_div(args.plan.vectors, args.across) && kWarp % args.across == 0);
  CHECK(args.across <= tuning::map_mean::kWidestStrip);
  CHECK(device.blocks == args.plan.samples * args.strips * args.cluster_blocks);
}

std::string kernel_for_mean(int samples, int vectors, int side) {
  current_case =
      std::to_string(samples) + "x" + std::to_string(vectors) + "x" + std::to_string(side);
  const MapMeanPlan plan = {DType::kFloat16, samples, vectors, side * side};
  return launch_map_mean(plan, 132, device.cluster_blocks, {}) ? launched : "none";
}

}  // namespace

Kernel<WindowPoolArgs> ne::cuda::window_pool_kernel_for(const WindowPoolPlan&) {
  return fake_kernel<WindowPoolArgs, inspect_windows>();
}

Kernel<MapMeanArgs> ne::cuda::map_mean_kernel_for(DType) {
  return fake_kernel<MapMeanArgs, inspect_means>();
}

TEST(the_strips_of_a_mean_cover_its_channels) {
  CHECK(kernel_for_mean(1, 144, 7) == "4 wide in 1");
  CHECK(kernel_for_mean(1, 4, 112) == "2 wide in 8");
  CHECK(kernel_for_mean(1, 4, 1024) == "none");
  for (int draw = 0; draw < 20000; ++draw) {
    device.cluster_blocks = pick({1, 2, 8});
    kernel_for_mean(pick({1, 3, 64}), 1 + generator() % 70, 1 + generator() % 200);
  }
}
