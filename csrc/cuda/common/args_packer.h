// Translates the parts of a plan into the structs of operand_args.h.
#pragma once

#include <cmath>

#include "cuda/common/operand_access.h"

namespace ne::cuda {

template <class F>
class ArgsPacker {
 public:
  using Real = typename F::Real;

  // A thread's index counts the elements of an array whose shape is `indexed_sizes`.
  ArgsPacker(const Geometry& geometry, SlabCut cut, const PerDim& indexed_sizes)
      : geometry_(geometry), cut_(cut), sizes_(indexed_sizes) {}

  // In the forward kernels, a thread's index counts only the elements of the first slab.
  static ArgsPacker for_slabs(const Geometry& geometry, int slabs) {
    const SlabCut cut = cut_into_slabs(geometry, F::kWidth, slabs);
    PerDim sizes = geometry.sizes;
    sizes[cut.dim] = cut.size;
    return {geometry, cut, sizes};
  }

  void pack(GridArgs<F>& grid) const {
    const int rank = geometry_.rank;
    grid = {};
    grid.slab_step = cut_.size * geometry_.elements_below(cut_.dim);
    grid.cut_run = geometry_.elements_below(cut_.dim + 1);
    grid.sample_share = cut_.dim == rank - 1 ? 0 : grid.slab_step;
    grid.rank = rank;
    grid.row_size = geometry_.sizes[0];
    grid.slab_size = sizes_[0];
    for (int d = 1; d < rank; ++d) {
      grid.below[d - 1] = Divider::by(grid.slab_size);
      grid.slab_size *= sizes_[d];
    }
    if (geometry_.channel_dim != Geometry::kNone && geometry_.channel_dim != cut_.dim) {
      grid.channel_period = geometry_.elements_below(geometry_.channel_dim + 1);
      grid.by_channel_period = Divider::by(grid.channel_period);
    }
  }

  // Fills the fields that the affine and the generic kernel's arguments have in common.
  template <class Args>
  void pack_header(Args& args, const ElementwisePlan& plan) const {
    pack(args.grid);
    pack(args.out, Source{0, /*operand=*/0}, 0);
    args.out_splits_sectors = splits_sectors(geometry_, plan.out());
    args.activation = narrowed<Real>(plan.activation);
    args.post_scale = plan.post_scale;
    args.term_count = plan.terms.size();
    args.fold = plan.fold;
  }

  void pack(SourceArgs<F>& args, const Source& source, int64_t covered) const {
    args = {};
    if (source.is_number()) return void(args.number = source.number);
    const Operand& operand = geometry_.operands[source.operand];
    const int64_t bytes = size_of(operand.dtype);
    args.data = operand.data;
    args.dtype = operand.dtype;
    args.access = access_of(geometry_, operand, F::kWidth, F::kStreamBytes, covered);
    int64_t carried = 0;  // the distance that one full pass over dimension d - 1 has moved
    for (int d = 0; d < geometry_.rank; ++d) {
      args.jumps[d] = (operand.strides[d] - carried) * bytes;
      carried = operand.strides[d] * sizes_[d];
    }
    args.slab_stride = cut_.size * operand.strides[cut_.dim] * bytes;
  }

  void pack(TermArgs<F>& args, const TermPlan& term, Fold fold) const {
    const int64_t covered = covered_by(geometry_, term);
    args.channels = {term.is_narrow(), static_cast<uint32_t>(covered)};
    pack(args.x, term.x, covered);
    pack(args.scale, term.scale, covered);
    pack(args.bias, term.bias, covered);
    pack(args.weight, term.weight, covered);
    args.activation = narrowed<Real>(term.activation);
    args.coeff = term.coeff;
    args.pattern = term.is_affine() ? pattern_of(args.scale, args.bias) : ScaleBiasPattern::kNone;
    args.is_only_added =
        fold == Fold::kSum && term.weight.is_number() && term.activation.is_identity() &&
        (!term.is_narrow() || (!F::kScalar && !term.is_affine() && std::isfinite(args.coeff)));
    args.fill_bits = fill_bits_of(term, args.x.dtype);
  }

 private:
  // A missing channel times the coefficient must give -0, which leaves any sum unchanged.
  static uint32_t fill_bits_of(const TermPlan& term, DType dtype) {
    if (term.x.is_number()) return 0x3c003c00;  // two ones in float16
    if (std::signbit(term.coeff)) return 0;
    return size_of(dtype) == 2 ? 0x80008000 : 0x80000000;
  }

  static ScaleBiasPattern pattern_of(const SourceArgs<F>& scale, const SourceArgs<F>& bias) {
    if (scale.slab_stride == 0 && bias.slab_stride == 0) return ScaleBiasPattern::kByLane;
    if (is_one_value<F>(scale.access) && is_one_value<F>(bias.access))
      return ScaleBiasPattern::kBySlab;
    const auto steps = [](Access how) { return is_one_value<F>(how) || how == Access::kStep; };
    return steps(scale.access) && steps(bias.access) ? ScaleBiasPattern::kByStep
                                                     : ScaleBiasPattern::kAnyhow;
  }

  const Geometry& geometry_;
  const SlabCut cut_;
  const PerDim sizes_;
};

}  // namespace ne::cuda
