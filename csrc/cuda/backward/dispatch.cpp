// Chooses how a backward kernel walks a plan.
#include <algorithm>
#include <numeric>
#include <tuple>

#include "cuda/backward/args.h"
#include "cuda/common/operand_access.h"
#include "cuda/tuning.h"

namespace ne::cuda {
namespace {

// Says how many vectors a kernel takes in a step, and whether it reads through the SharedBuffer.
struct Reading {
  int (*slabs_for)(int width);
  bool from_buffer;
};

bool is_fixed_along(const Operand& operand, int dim) { return operand.strides[dim] == 0; }

// A vector must not cross the end of the walked dimension, nor the end of a term's channel range.
bool has_whole_vectors(const Geometry& geometry, const Walk& walk,
                       const std::vector<TermPlan>& terms) {
  const auto covers_whole = [&](const TermPlan& term) {
    return !term.is_narrow() ||
           (covered_by(geometry, term) % walk.width == 0 &&
            geometry.elements_below(geometry.channel_dim + 1) % walk.width == 0);
  };
  return geometry.sizes[walk.dim] % walk.bundle == 0 &&
         std::all_of(terms.begin(), terms.end(), covers_whole);
}

// Lists the operands that go into the SharedBuffer. Returns false if they do not fit, or if an
// operand cannot be read or written in vectors.
bool list_buffered_operands(const GradientPlan& plan, const Reading& reading, Walk& walk) {
  const Geometry& geometry = plan.geometry;
  std::vector<const GradOutput*> output_of(geometry.operands.size());
  for (const GradOutput& output : plan.outputs) output_of[output.operand] = &output;
  for (size_t i = 1; i < geometry.operands.size(); ++i) {
    const Operand& operand = geometry.operands[i];
    if (output_of[i] && plan.is_summed(*output_of[i])) continue;
    if (!is_tuned(operand.dtype)) return false;
    const Access access = access_of(geometry, operand, walk.width, 16, 0);
    if (output_of[i]) {
      if (access != Access::kStream) return false;
    } else if (!reading.from_buffer) {
      if (access == Access::kStep || access == Access::kGather) return false;
    } else if (is_fixed_along(operand, walk.dim)) {
      walk.fixed.push_back(i);
    } else if (access == Access::kStream) {
      walk.streams.push_back(i);
    } else if (access != Access::kSplat) {
      return false;
    }
  }
  walk.step_cells = walk.streams.size() * walk.slabs;
  return std::max(walk.fixed.size(), walk.streams.size()) <= kMaxBuffered &&
         walk.cells() * kCellBytes * kWarp <= kMaxSharedBytes;
}

Walk walk_of_width(const GradientPlan& plan, int dim, int width, const Reading& reading) {
  Walk walk = {dim, width, reading.slabs_for(width),
               int(width / std::gcd(plan.geometry.elements_below(dim), width))};
  for (const GradOutput& output : plan.outputs) {
    walk.accumulators.push_back(plan.is_summed(output) ? walk.accumulator_count++ : -1);
  }
  walk.vector_cells = dim == 0 ? 1 : ceil_div(width * sizeof(float), kCellBytes);
  return walk;
}

Walk widest_walk(const GradientPlan& plan, int dim, const std::vector<TermPlan>& terms,
                 const Reading& reading) {
  for (const int width : {8, 4}) {
    if (plan.in_double || plan.geometry.rank > kVectorRank) break;
    Walk walk = walk_of_width(plan, dim, width, reading);
    if (has_whole_vectors(plan.geometry, walk, terms) &&
        list_buffered_operands(plan, reading, walk))
      return walk;
  }
  return walk_of_width(plan, dim, 1, reading);
}

int64_t stripes_for(const Geometry& geometry, const Walk& walk) {
  const int64_t along = geometry.sizes[walk.dim] / walk.bundle;
  const int slabs = walk.slabs;
  const int64_t to_fill_gpu =
      geometry.numel() / walk.width / tuning::gradient_threads(!walk.streams.empty());
  const bool is_tiny = geometry.numel() <= tuning::kMostElementsOfShortStripes;
  const int64_t fewest =
      walk.accumulator_count == 0 || is_tiny ? slabs : tuning::kFewestStripeSteps;
  const int64_t steps =
      std::clamp<int64_t>(round_up(to_fill_gpu, slabs), fewest, tuning::kMostStripeSteps);
  const int64_t stripes = ceil_div(along, steps);
  if (walk.dim != 0) return stripes;
  // Here a warp adds up the stripes of a row, so a row gets whole warps, or a warp gets whole rows.
  if (stripes > kWarp) return round_up(stripes, kWarp);
  int64_t lanes = 1;
  while (lanes < stripes || (lanes < kWarp && 2 * lanes * slabs <= along)) lanes *= 2;
  return lanes;
}

std::optional<Walk> checked_walk(const GradientPlan& plan, int dim,
                                 const std::vector<TermPlan>& terms, const Reading& reading) {
  // The limit is 2^30 elements because rounding the stripes up can double the number of threads.
  if (terms.size() > kMaxTermsPerLaunch || !fits_32_bits(plan.geometry) ||
      plan.geometry.numel() > (int64_t{1} << 30)) {
    return std::nullopt;
  }
  Walk walk = widest_walk(plan, dim, terms, reading);
  walk.block_threads = tuning::kGradientThreads;
  while (walk.cells() * kCellBytes * walk.block_threads > kMaxSharedBytes) walk.block_threads /= 2;
  if (walk.block_threads < kWarp) return std::nullopt;
  walk.stripes = stripes_for(plan.geometry, walk);
  walk.lanes = dim == 0 ? std::min<int64_t>(walk.stripes, kWarp) : 0;
  return walk;
}

}  // namespace

int dim_to_walk(const GradientPlan& plan) {
  const Geometry& geometry = plan.geometry;
  const auto merit_of = [&](int dim) {
    const auto sums_here = [&](const GradOutput& output) { return plan.sums_along(output, dim); };
    const auto is_fixed = [&](const Operand& operand) { return is_fixed_along(operand, dim); };
    // Earlier criteria win. The first keeps a stripe within one channel, because a thread checks a
    // term's channel range only once per step.
    return std::tuple(dim != geometry.channel_dim,
                      std::count_if(plan.outputs.begin(), plan.outputs.end(), sums_here),
                      geometry.elements_below(dim + 1) % 4 == 0,
                      std::count_if(geometry.operands.begin(), geometry.operands.end(), is_fixed),
                      geometry.sizes[dim]);
  };
  int best = 0;
  for (int dim = 1; dim < geometry.rank; ++dim) {
    if (merit_of(dim) > merit_of(best)) best = dim;
  }
  return best;
}

std::optional<Walk> plan_walk(const ElementwiseGradientPlan& plan, int dim) {
  return checked_walk(plan, dim, plan.terms, {tuning::gradient_slabs, true});
}

std::optional<Walk> plan_walk(const LpNormGradientPlan& plan, int dim) {
  return checked_walk(plan, dim, {}, {tuning::lp_norm_gradient_slabs, false});
}

bool is_linear(const ElementwiseGradientPlan& plan, const Walk& walk) {
  const auto is_among = [](const Source& source, const std::vector<int>& operands) {
    return std::count(operands.begin(), operands.end(), source.operand) > 0;
  };
  const auto is_fixed = [&](const Source& source, GradOutputId output) {
    return (source.is_number() || is_among(source, walk.fixed)) &&
           (output == kUnwanted || walk.accumulators[output] >= 0);
  };
  bool linear = walk.width == kLinearWidth && plan.fold == Fold::kSum &&
                plan.terms.size() <= kMaxLinearTerms && walk.streams.size() <= kMaxLinearStreams;
  for (size_t t = 0; linear && t < plan.terms.size(); ++t) {
    const TermPlan& term = plan.terms[t];
    const TermGradOutputs& outputs = plan.term_outputs[t];
    const bool reads_x =
        !plan.activation.is_identity() || outputs.scale != kUnwanted || outputs.weight != kUnwanted;
    linear = term.activation.is_identity() && !term.is_narrow() &&
             (!reads_x || is_among(term.x, walk.streams)) &&
             (outputs.x == kUnwanted || walk.accumulators[outputs.x] < 0) &&
             is_fixed(term.scale, outputs.scale) && is_fixed(term.bias, outputs.bias) &&
             is_fixed(term.weight, outputs.weight);
  }
  return linear;
}

}  // namespace ne::cuda
