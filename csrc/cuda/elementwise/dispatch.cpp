// Chooses the elementwise kernel's format for a plan.
#include <algorithm>
#include <numeric>

#include "cuda/elementwise/affine_args.h"
#include "cuda/elementwise/elementwise.h"
#include "cuda/kernels.h"

namespace ne::cuda {
namespace {

// Slabs that start on a multiple of this many vectors start on a cache line.
constexpr int kLineVectors = 8;
// Leaves room to round a slab up to whole vectors.
constexpr int64_t kMaxElements = (int64_t{1} << 31) - 1024;
constexpr int64_t kMaxBytes = int64_t{1} << 32;

// Whether a vector never straddles the end of a run of this many elements.
bool holds_whole_vectors(const Geometry& geometry, int64_t run, int width) {
  return run % width == 0 || run == geometry.numel();
}

bool is_wide(Access access) { return access == Access::kStream || access == Access::kVector; }

bool has_wide_stores(const ElementwisePlan& plan, int width) {
  return is_wide(access_of(plan.geometry, plan.out(), width, 16, 0));
}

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

// The smallest share of a dimension that makes few enough slabs, each of whole vectors.
int64_t slab_share(const Geometry& geometry, int dim, int width, int slabs) {
  const int64_t rows = geometry.sizes[dim], row_size = geometry.elements_below(dim);
  const int64_t share = ceil_div(rows, slabs);
  const auto rows_for = [&](int64_t elements) { return elements / std::gcd(elements, row_size); };
  // Whole cache lines are worth an eighth of a slab's imbalance.
  const int64_t to_lines = rows_for(std::max(width * kLineVectors, 64));
  const int64_t step = to_lines * 8 <= share ? to_lines : rows_for(width);
  return std::min(round_up(share, step), rows);
}

// Dimensions (C, HW, N) come from a gate [N, C] in channels_last, which only a cut along HW makes
// the same in every slab.
bool suits_cut_within_samples(const Geometry& geometry, int width, int slabs) {
  if (geometry.rank != 3 || geometry.channel_dim != Geometry::kNone) return false;
  const auto is_gate = [](const Operand& operand) {
    return operand.strides[0] != 0 && operand.strides[1] == 0 && operand.strides[2] != 0;
  };
  return geometry.elements_below(2) % width == 0 &&
         std::any_of(geometry.operands.begin(), geometry.operands.end(), is_gate) &&
         slab_share(geometry, 1, width, slabs) * slabs <= geometry.sizes[1] * 5 / 4;
}

// A gate with a residual is faster from the shelf.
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

template <int kWidth>
std::optional<cudaError_t> launch_if_affine(const ElementwisePlan& plan, cudaStream_t stream) {
  if (prefers_generic(plan, kWidth) || plan.fold > Fold::kMin ||
      kWidth * size_of(plan.out().dtype) != 16) {
    return std::nullopt;
  }
  if (has_only_streams(plan, kWidth))
    return launch_affine<Format<float, kWidth, false>>(plan, stream);
  // Gathers of float32, and those of a lone term, are as fast from the shelf.
  if (kWidth == 4 || plan.is_lone_term()) return std::nullopt;
  return launch_affine<Format<float, 8, true>>(plan, stream);
}

template <int kWidth>
cudaError_t launch_vectors(const ElementwisePlan& plan, cudaStream_t stream) {
  if (const auto status = launch_if_affine<kWidth>(plan, stream)) return *status;
  return is_unaligned(plan, kWidth) ? launch_generic<Format<float, kWidth, true>>(plan, stream)
                                    : launch_generic<Format<float, kWidth, false>>(plan, stream);
}

// The dimension to halve so that the plan comes nearer to 32-bit arithmetic, if it needs to.
int dim_to_split(const Geometry& geometry) {
  bool fits = geometry.numel() <= kMaxElements;
  int widest_dim = 0;
  int64_t widest = 0;
  for (const Operand& operand : geometry.operands) {
    int64_t extent = 0;
    for (int d = 0; d < geometry.rank; ++d) {
      const int64_t bytes = (geometry.sizes[d] - 1) * operand.strides[d] * size_of(operand.dtype);
      extent += bytes;
      if (bytes > widest) widest = bytes, widest_dim = d;
    }
    fits = fits && extent < kMaxBytes;
  }
  return fits ? Geometry::kNone : widest_dim;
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

}  // namespace

Access access_of(const Geometry& geometry, const Operand& operand, int width, int stream_bytes,
                 int64_t covered) {
  const int bytes = width * size_of(operand.dtype);
  const Access wide =
      bytes <= stream_bytes && operand.dtype <= DType::kFloat64 ? Access::kStream : Access::kVector;
  if (width == 1) return wide;
  if (covered != 0) {
    const int64_t period = geometry.elements_below(geometry.channel_dim + 1);
    if (covered % width != 0 || !holds_whole_vectors(geometry, period, width)) {
      return Access::kGather;
    }
  }
  const int run_dims = geometry.uniform_dims(operand);
  const bool whole = holds_whole_vectors(geometry, geometry.elements_below(run_dims), width);
  if (operand.strides[0] == 0) {
    return whole ? Access::kSplat : geometry.sizes[0] >= width ? Access::kStep : Access::kGather;
  }
  const int alignment = std::min(bytes, 16);
  bool aligned = reinterpret_cast<uintptr_t>(operand.data) % alignment == 0;
  for (int d = run_dims; d < geometry.rank; ++d) {
    aligned = aligned && operand.strides[d] * size_of(operand.dtype) % alignment == 0;
  }
  return operand.strides[0] == 1 && whole && aligned ? wide : Access::kGather;
}

bool splits_sectors(const Geometry& geometry, const Operand& operand) {
  if (geometry.rank == 1 || operand.strides[0] != 1 || operand.strides[1] == geometry.sizes[0])
    return false;
  const int64_t elements = geometry.sizes[0] | operand.strides[1];
  return (reinterpret_cast<uintptr_t>(operand.data) | elements * size_of(operand.dtype)) %
             kSectorBytes !=
         0;
}

bool fits_32_bits(const Geometry& geometry) { return dim_to_split(geometry) == Geometry::kNone; }

int64_t covered_by(const Geometry& geometry, const TermPlan& term) {
  return term.is_narrow() ? term.width * geometry.elements_below(geometry.channel_dim) : 0;
}

SlabCut cut_into_slabs(const Geometry& geometry, int width, int slabs) {
  const int dim = suits_cut_within_samples(geometry, width, slabs) ? 1 : geometry.rank - 1;
  return {dim, slab_share(geometry, dim, width, slabs)};
}

cudaError_t launch_elementwise(const ElementwisePlan& plan, cudaStream_t stream) {
  const int dim = dim_to_split(plan.geometry);
  if (dim != Geometry::kNone) {
    const int64_t size = plan.geometry.sizes[dim];
    const int64_t half = size > 256 ? round_up(size / 2, 64) : size / 2;  // keeps the alignment
    const cudaError_t status = launch_elementwise(slice(plan, dim, 0, half), stream);
    if (status != cudaSuccess) return status;
    return launch_elementwise(slice(plan, dim, half, size - half), stream);
  }
  if (plan.in_double) return launch_generic<Format<double, 1, false>>(plan, stream);
  switch (vector_width(plan)) {
    case 8:
      return launch_vectors<8>(plan, stream);
    case 4:
      return launch_vectors<4>(plan, stream);
    default:
      return launch_generic<Format<float, 1, false>>(plan, stream);
  }
}

}  // namespace ne::cuda
