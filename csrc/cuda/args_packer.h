// From the parts of a plan to those of a kernel's arguments.
#pragma once

#include "cuda/elementwise_args.h"

namespace ne::cuda {

template <class F>
class ArgsPacker {
 public:
  using Real = typename F::Real;

  // A thread's index counts the elements of a block of these sizes.
  ArgsPacker(const Geometry& geometry, SlabCut cut, const PerDim& indexed_sizes)
      : geometry_(geometry), cut_(cut), sizes_(indexed_sizes) {}

  void pack(GridArgs<F>& grid) const {
    const int rank = geometry_.rank;
    grid = {};
    grid.numel = geometry_.numel();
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

  void pack(SourceArgs<F>& args, const Source& source, int64_t covered) const {
    args = {};
    if (source.is_number()) return void(args.number = source.number);
    const Operand& operand = geometry_.operands[source.operand];
    const int64_t bytes = size_of(operand.dtype);
    args.data = operand.data;
    args.dtype = operand.dtype;
    args.access = access_of(geometry_, operand, F::kWidth, F::kStreamBytes, covered);
    int64_t carried = 0;  // how far the dimension inside has moved when it wraps
    for (int d = 0; d < geometry_.rank; ++d) {
      args.jumps[d] = (operand.strides[d] - carried) * bytes;
      carried = operand.strides[d] * sizes_[d];
    }
    args.slab_stride = cut_.size * operand.strides[cut_.dim] * bytes;
  }

  void pack(TermArgs<F>& args, const TermPlan& term, Fold fold) const {
    args.covered = covered_by(geometry_, term);
    pack(args.x, term.x, args.covered);
    pack(args.scale, term.scale, args.covered);
    pack(args.bias, term.bias, args.covered);
    pack(args.weight, term.weight, args.covered);
    args.activation = narrowed<Real>(term.activation);
    args.coeff = term.coeff;
    args.affine = term.is_affine() ? affine_of(args.scale, args.bias) : Affine::kNone;
    args.is_just_added = fold == Fold::kSum && term.weight.is_number() && !term.is_narrow() &&
                         term.activation.kind == ActivationKind::kIdentity;
    args.is_narrow = term.is_narrow();
  }

 private:
  static Affine affine_of(const SourceArgs<F>& scale, const SourceArgs<F>& bias) {
    if (is_one_value<F>(scale.access) && is_one_value<F>(bias.access)) return Affine::kBySlab;
    return scale.slab_stride == 0 && bias.slab_stride == 0 ? Affine::kByLane : Affine::kAnyhow;
  }

  const Geometry& geometry_;
  const SlabCut cut_;
  const PerDim sizes_;
};

}  // namespace ne::cuda
