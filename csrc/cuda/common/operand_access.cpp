#include "cuda/common/operand_access.h"

#include <algorithm>
#include <numeric>

#include "cuda/common/launch.h"

namespace ne::cuda {

namespace {

// Slabs that start on a multiple of this many vectors start on a cache line.
constexpr int kLineVectors = 8;
// The margin leaves room to round a slab up to whole vectors.
constexpr int64_t kMaxElements = (int64_t{1} << 31) - 1024;
constexpr int64_t kMaxBytes = int64_t{1} << 32;

// Says whether no vector crosses from one run of this many elements into the next.
bool holds_whole_vectors(const Geometry& geometry, int64_t run, int width) {
  return run % width == 0 || run == geometry.numel();
}

// Returns the fewest indices of `dim` per slab that give at most `slabs` slabs of whole vectors.
int64_t slab_share(const Geometry& geometry, int dim, int width, int slabs) {
  const int64_t rows = geometry.sizes[dim], row_size = geometry.elements_below(dim);
  const int64_t share = ceil_div(rows, slabs);
  const auto rows_for = [&](int64_t elements) { return elements / std::gcd(elements, row_size); };
  // A slab is rounded up to whole cache lines if that makes it at most an eighth larger.
  const int64_t to_lines = rows_for(std::max(width * kLineVectors, 64));
  const int64_t step = to_lines * 8 <= share ? to_lines : rows_for(width);
  return std::min(round_up(share, step), rows);
}

}  // namespace

// A gate of shape [N, C] in channels_last leaves the dimensions (C, HW, N). Cutting along HW rather
// than N gives all of a thread's slabs the same gate values, so it loads them once.
bool suits_cut_within_samples(const Geometry& geometry, int width, int slabs) {
  if (geometry.rank != 3 || geometry.channel_dim != Geometry::kNone) return false;
  const auto is_gate = [](const Operand& operand) {
    return operand.strides[0] != 0 && operand.strides[1] == 0 && operand.strides[2] != 0;
  };
  return geometry.elements_below(2) % width == 0 &&
         std::any_of(geometry.operands.begin(), geometry.operands.end(), is_gate) &&
         slab_share(geometry, 1, width, slabs) * slabs <= geometry.sizes[1] * 5 / 4;
}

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

int64_t covered_by(const Geometry& geometry, const TermPlan& term) {
  return term.is_narrow() ? term.width * geometry.elements_below(geometry.channel_dim) : 0;
}

SlabCut cut_into_slabs(const Geometry& geometry, int width, int slabs) {
  const int dim = suits_cut_within_samples(geometry, width, slabs) ? 1 : geometry.rank - 1;
  return {dim, slab_share(geometry, dim, width, slabs)};
}

}  // namespace ne::cuda
