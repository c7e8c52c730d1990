// Chooses how a backward kernel walks a plan.
#include <algorithm>

#include "cuda/gradient_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

constexpr int kMaxSharedBytes = 48 * 1024;

// Vectors do not cross the ends of rows here, nor of the channels that a term covers.
bool fits_vectors(const GradientPlan& plan, int width, const std::vector<TermPlan>& terms) {
  const Geometry& geometry = plan.geometry;
  if (plan.in_double || geometry.rank > kVectorRank || geometry.sizes[0] % width != 0) return false;
  for (const TermPlan& term : terms) {
    if (covered_by(geometry, term) % width != 0) return false;
  }
  std::vector<bool> is_summed(geometry.operands.size());
  for (const Sink& sink : plan.sinks) {
    is_summed[sink.operand] = plan.is_summed(sink);
    if (!is_summed[sink.operand] && size_of(plan.operand_of(sink).dtype) * width > 16) return false;
  }
  for (size_t i = 1; i < geometry.operands.size(); ++i) {
    const Operand& operand = geometry.operands[i];
    if (is_summed[i]) continue;
    if (!is_tuned(operand.dtype) || access_of(geometry, operand, width, 16, 0) == Access::kGather) {
      return false;
    }
  }
  return true;
}

int64_t stripes_for(const Geometry& geometry, const Walk& walk) {
  const int64_t along = geometry.sizes[walk.dim] / (walk.dim == 0 ? walk.width : 1);
  const int slabs = tuning::gradient_slabs(walk.width);
  const int64_t to_fill_gpu = geometry.numel() / walk.width / tuning::kGradientWantedThreads;
  const int64_t steps = walk.slot_count == 0 ? slabs
                                             : std::clamp<int64_t>(round_up(to_fill_gpu, slabs),
                                                                   tuning::kFewestStripeSteps,
                                                                   tuning::kMostStripeSteps);
  const int64_t stripes = ceil_div(along, steps);
  if (walk.dim != 0) return stripes;
  // Whole warps, or a whole number of rows to a warp, with neighbours side by side in memory.
  if (stripes > kWarp) return round_up(stripes, kWarp);
  int64_t lanes = 1;
  while (lanes < stripes || (lanes < kWarp && 2 * lanes * slabs <= along)) lanes *= 2;
  return lanes;
}

template <class Plan>
cudaError_t launch_in_format(const Plan& plan, const Walk& walk, void* sums, cudaStream_t stream) {
  const auto launch = [&](auto format) {
    return GradientLauncher<decltype(format)>::launch(plan, walk, sums, stream);
  };
  if (plan.in_double) return launch(Format<double, 1, false>{});
  if (walk.width == 8) return launch(Format<float, 8, false>{});
  return walk.width == 4 ? launch(Format<float, 4, false>{}) : launch(Format<float, 1, false>{});
}

}  // namespace

int dim_to_walk(const GradientPlan& plan) {
  const Geometry& geometry = plan.geometry;
  int best = 0;
  std::pair<int64_t, int64_t> best_merit{-1, 0};
  for (int dim = 0; dim < geometry.rank; ++dim) {
    const auto sums_here = [&](const Sink& sink) { return plan.sums_along(sink, dim); };
    const std::pair<int64_t, int64_t> merit{
        std::count_if(plan.sinks.begin(), plan.sinks.end(), sums_here), geometry.sizes[dim]};
    // A thread works out a term's cover once for a step, so a stripe keeps to one channel.
    if (dim != geometry.channel_dim && merit > best_merit) best = dim, best_merit = merit;
  }
  return best;
}

std::optional<Walk> plan_walk(const GradientPlan& plan, int dim,
                              const std::vector<TermPlan>& terms) {
  // Rounding the stripes up can double the number of threads.
  if (terms.size() > kMaxTermsPerLaunch || !fits_32_bits(plan.geometry) ||
      plan.geometry.numel() > (int64_t{1} << 30)) {
    return std::nullopt;
  }
  Walk walk = {dim};
  for (const Sink& sink : plan.sinks) {
    walk.slots.push_back(plan.is_summed(sink) ? walk.slot_count++ : -1);
  }
  const auto bytes_per_thread = [&] {
    return walk.slot_count * (dim == 0 ? 1 : walk.width) * (plan.in_double ? 8 : 4);
  };
  for (const int width : {8, 4, 1}) {
    walk.width = width;
    if (bytes_per_thread() * kWarp <= kMaxSharedBytes && fits_vectors(plan, width, terms)) break;
  }
  walk.block_threads = tuning::kGradientThreads;
  while (bytes_per_thread() * walk.block_threads > kMaxSharedBytes) walk.block_threads /= 2;
  walk.shared_bytes = bytes_per_thread() * walk.block_threads;
  walk.stripes = stripes_for(plan.geometry, walk);
  walk.lanes = dim == 0 ? std::min<int64_t>(walk.stripes, kWarp) : 0;
  return walk;
}

cudaError_t launch_gradient(const ElementwiseGradientPlan& plan, const Walk& walk, void* sums,
                            cudaStream_t stream) {
  return launch_in_format(plan, walk, sums, stream);
}

cudaError_t launch_gradient(const NormalizeGradientPlan& plan, const Walk& walk, void* sums,
                            cudaStream_t stream) {
  return launch_in_format(plan, walk, sums, stream);
}

}  // namespace ne::cuda
