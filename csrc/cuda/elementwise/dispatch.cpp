// Chooses among the elementwise kernels for a plan, and picks a format and a schedule.
#include <algorithm>
#include <functional>
#include <numeric>

#include "cuda/elementwise/launch.h"

namespace ne::cuda {
namespace {

bool is_wide(Access access) { return access == Access::kStream || access == Access::kVector; }

bool has_wide_stores(const ElementwisePlan& plan, int width) {
  return is_wide(access_of(plan.geometry, plan.out(), width, 16, 0));
}

// Returns the number of elements in a vector, which is 1 if the plan needs the scalar format.
int vector_width(const ElementwisePlan& plan) {
  const Geometry& geometry = plan.geometry;
  const auto has_tuned_type = [](const Operand& operand) { return is_tuned(operand.dtype); };
  const auto is_number_but_one = [](const TermPlan& term) {
    return term.x.is_number() && term.x.number != 1;
  };
  if (geometry.rank > kVectorRank ||
      std::any_of(plan.terms.begin(), plan.terms.end(), is_number_but_one) ||
      !std::all_of(geometry.operands.begin() + 1, geometry.operands.end(), has_tuned_type)) {
    return 1;
  }
  const auto has_float_input = [&](const TermPlan& term) {
    return !term.x.is_number() && geometry.operands[term.x.operand].dtype == DType::kFloat32;
  };
  if (plan.out().dtype == DType::kFloat32 ||
      std::any_of(plan.terms.begin(), plan.terms.end(), has_float_input)) {
    return 4;
  }
  return !has_wide_stores(plan, 8) && has_wide_stores(plan, 4) ? 4 : 8;
}

bool stores_whole_vectors(const ElementwisePlan& plan, int width) {
  return plan.geometry.numel() % width == 0 && has_wide_stores(plan, width);
}

bool is_unaligned(const ElementwisePlan& plan, int width) {
  const Geometry& geometry = plan.geometry;
  if (!stores_whole_vectors(plan, width)) return true;
  for (const TermPlan& term : plan.terms) {
    const int64_t covered = covered_by(geometry, term);
    for (const Source* source : {&term.x, &term.scale, &term.bias, &term.weight}) {
      if (source->is_number()) continue;
      const Operand& operand = geometry.operands[source->operand];
      const Access access = access_of(geometry, operand, width, 16, covered);
      if (access == Access::kStep || access == Access::kGather) return true;
      if (source == &term.x && access != Access::kStream) return true;
    }
  }
  return false;
}

// x * gate + y in channels_last is faster in the generic kernel.
bool prefers_generic(const ElementwisePlan& plan, int width) {
  return plan.terms.size() == 2 && suits_cut_within_samples(plan.geometry, width, 2) &&
         !is_unaligned(plan, width);
}

bool has_only_streams(const ElementwisePlan& plan, int width) {
  const Geometry& geometry = plan.geometry;
  const auto is_stream = [&](const TermPlan& term) {
    return !term.x.is_number() && access_of(geometry, geometry.operands[term.x.operand], width, 16,
                                            covered_by(geometry, term)) == Access::kStream;
  };
  return stores_whole_vectors(plan, width) &&
         std::all_of(plan.terms.begin(), plan.terms.end(), is_stream);
}

std::optional<cudaError_t> launch_if_affine(const ElementwisePlan& plan, int width, Stream stream) {
  using namespace tuning::affine;
  if (prefers_generic(plan, width) || plan.fold > Fold::kMin ||
      width * size_of(plan.out().dtype) != 16) {
    return std::nullopt;
  }
  if (has_only_streams(plan, width)) {
    if (width == 4 && plan.is_lone_term()) return launch_affine<Aligned4, LoneTerm>(plan, stream);
    if (width == 4) return launch_affine<Aligned4, ManyTerms>(plan, stream);
    if (plan.is_lone_term()) return launch_affine<Aligned8, LoneTerm>(plan, stream);
    if (plan.terms.size() <= 2) return launch_affine<Aligned8, TwoTerms>(plan, stream);
    return launch_affine<Aligned8, ManyTerms>(plan, stream);
  }
  // The generic kernel is as fast at gathering float32 elements, or those of a lone term.
  if (width == 4 || plan.is_lone_term() || plan.terms.size() > 2) return std::nullopt;
  return launch_affine<Unaligned8, TwoUnalignedTerms>(plan, stream);
}

ElementwisePlan slice(ElementwisePlan plan, int dim, int64_t start, int64_t size) {
  Geometry& geometry = plan.geometry;
  geometry.sizes[dim] = size;
  for (Operand& operand : geometry.operands) {
    operand.data += start * operand.strides[dim] * size_of(operand.dtype);
  }
  for (TermPlan& term : plan.terms) {
    if (term.is_narrow() && dim == geometry.channel_dim) {
      term.width = std::clamp<int64_t>(term.width - start, 0, size);
    }
  }
  return plan;
}

// A large plan with too many dimensions for vectors is faster as a few plans with fewer, as for the
// four places in an upsampled 2x2 block. Returns the dimension to take apart, or kNone.
int dim_to_unroll(const Geometry& geometry) {
  if (geometry.rank <= kVectorRank || geometry.channel_dim != Geometry::kNone)
    return Geometry::kNone;
  PerDim sizes = geometry.sizes;
  std::sort(sizes.begin() + 1, sizes.begin() + geometry.rank);
  const int64_t launches = std::accumulate(&sizes[1], &sizes[1 + geometry.rank - kVectorRank],
                                           int64_t{1}, std::multiplies());
  if (launches > tuning::kMostUnrolledLaunches ||
      geometry.numel() < launches * tuning::kFewestUnrolledElements) {
    return Geometry::kNone;
  }
  return std::find(geometry.sizes.begin() + 1, geometry.sizes.end(), sizes[1]) -
         geometry.sizes.begin();
}

// The plan's indices and byte offsets must fit 32 bits.
cudaError_t launch_best_kernel(const ElementwisePlan& plan, Stream stream) {
  using namespace tuning::generic;
  if (plan.in_double) return launch_generic<ScalarDouble, Scalars<double>>(plan, stream);
  if (const auto status = launch_if_direct(plan, stream)) return *status;
  if (const int dim = dim_to_unroll(plan.geometry); dim != Geometry::kNone) {
    for (int64_t i = 0; i < plan.geometry.sizes[dim]; ++i) {
      ElementwisePlan part = slice(plan, dim, i, 1);
      part.geometry.simplify();
      if (const cudaError_t status = launch_best_kernel(part, stream)) return status;
    }
    return cudaSuccess;
  }
  const int width = vector_width(plan);
  if (width == 1) return launch_generic<ScalarFloat, Scalars<float>>(plan, stream);
  if (const auto status = launch_if_affine(plan, width, stream)) return *status;
  // With half as many elements to a vector, the unaligned format's extra work costs no time.
  if (width == 4 && plan.terms.size() <= 2)
    return launch_generic<Unaligned4, TwoTerms>(plan, stream);
  if (width == 4) return launch_generic<Unaligned4, ManyTerms>(plan, stream);
  if (!is_unaligned(plan, width)) return launch_generic<Aligned8, ManyAlignedTerms>(plan, stream);
  if (plan.is_lone_term()) return launch_generic<Unaligned8, LoneTerm>(plan, stream);
  return launch_generic<Unaligned8, ManyTerms>(plan, stream);
}

}  // namespace

// The kernels use 32-bit indices and offsets, so a larger plan is halved until its slices fit.
cudaError_t launch_elementwise(const ElementwisePlan& plan, Stream stream) {
  const int dim = dim_to_split(plan.geometry);
  if (dim == Geometry::kNone) return launch_best_kernel(plan, stream);
  const int64_t size = plan.geometry.sizes[dim];
  const int64_t half = size > 256 ? round_up(size / 2, 64) : size / 2;  // keeps the alignment
  const cudaError_t status = launch_elementwise(slice(plan, dim, 0, half), stream);
  if (status != cudaSuccess) return status;
  return launch_elementwise(slice(plan, dim, half, size - half), stream);
}

}  // namespace ne::cuda
