// Chooses a dense convolution's tiling by an estimate of its time.
#include <algorithm>
#include <cmath>

#include "cuda/convolution/dense_shape.h"

namespace ne::cuda {
namespace {

// A multiprocessor takes the longer of two times: that of its blocks' chains of dependent steps, in
// as many rounds as it needs to hold them, and that of all their instructions.
double nanoseconds_for(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
                       const ConvolutionDevice& device) {
  using namespace tuning::convolution;
  const DenseShape shape(plan, tiling, device);
  const DenseVariant& variant = shape.variant;
  const bool has_cluster = variant.loader == Loader::kStaged && tiling.splits > 1;
  const double idle = has_cluster && tiling.splits > 2 ? kIdleBesideClusters : 0;
  const int64_t blocks = ceil_div(shape.blocks, std::lround(device.multiprocessors * (1 - idle)));
  const double latency =
      variant.latency.tile * shape.tiles +
      variant.latency.step * shape.steps * (plan.prologue.exists ? kPrologueLatency : 1) +
      has_cluster * kExchangeLatency * (1 + tiling.splits);
  const double finished = 1.0 / tiling.splits + (tiling.splits > 1) * kHandOverWork;
  const double work = variant.work.tile * shape.tiles * finished +
                      variant.work.step * shape.steps * (plan.prologue.exists ? kPrologueWork : 1);
  return std::hypot(ceil_div(blocks, shape.resident_blocks) * latency, blocks * shape.warps * work);
}

}  // namespace

std::optional<ConvolutionTiling> choose_dense(const ConvolutionPlan& plan,
                                              const ConvolutionDevice& device) {
  std::optional<ConvolutionTiling> best;
  double least = INFINITY;
  for (const ConvolutionTiling& tiling : dense_tilings(plan, device)) {
    if (const double time = nanoseconds_for(plan, tiling, device); time < least)
      best = tiling, least = time;
  }
  return best;
}

}  // namespace ne::cuda
