// Packs a plan and its walk into a backward kernel's arguments, and launches it.
#include <algorithm>

#include "cuda/backward/args.h"
#include "cuda/common/args_packer.h"

namespace ne::cuda {
namespace {

template <class F>
class GradientPacker {
 public:
  GradientPacker(const GradientPlan& plan, const Walk& walk, WalkArgs<F>& args)
      : packer_(plan.geometry, {walk.dim, walk.stripes * walk.bundle}, plan.geometry.sizes),
        plan_(plan),
        walk_(walk),
        args_(args) {
    args.fixed.first_cell = walk.first_fixed_cell(), args.fixed.count = walk.fixed.size();
    args.streams.first_cell = walk.first_stream_cell(), args.streams.count = walk.streams.size();
    pack(args.grad, plan.grad);
  }

  void pack(SourceArgs<F>& args, const Source& source) const {
    packer_.pack(args, source, 0);
    assign_cells(args, source, {});
  }

  void pack(TermArgs<F>& args, const TermPlan& term, Fold fold) const {
    packer_.pack(args, term, fold);
    assign_cells(args.x, term.x, args.channels);
    assign_cells(args.scale, term.scale, args.channels);
    assign_cells(args.bias, term.bias, args.channels);
    assign_cells(args.weight, term.weight, args.channels);
  }

  void pack(GradOutputArgs<F>& args, GradOutputId id) const {
    args = {};
    if (id == kUnwanted) return;
    packer_.pack(args.target, Source{0, plan_.outputs[id].operand}, 0);
    args.cell = walk_.accumulators[id] < 0 ? -1 : walk_.accumulators[id] * walk_.vector_cells;
  }

  template <class Args>
  cudaError_t launch(Kernel<Args> kernel, const Args& all, void* partial_sums,
                     Stream stream) const {
    const Geometry& geometry = plan_.geometry;
    packer_.pack(args_.grid);
    args_.partial_sums = static_cast<typename F::Real*>(partial_sums);
    args_.accumulators = walk_.accumulator_count;
    args_.lanes = walk_.lanes;
    args_.stripes = walk_.stripes;
    args_.inner = geometry.elements_below(walk_.dim) * walk_.bundle / F::kWidth;
    args_.along = geometry.sizes[walk_.dim] / walk_.bundle;
    args_.by_inner = Divider::by(args_.inner);
    args_.by_stripes = Divider::by(args_.stripes);
    args_.threads = geometry.numel() / F::kWidth / args_.along * args_.stripes;
    args_.partials = geometry.numel() / geometry.sizes[walk_.dim] * walk_.partials();
    args_.cells = walk_.cells();
    args_.vector_cells = walk_.vector_cells;
    args_.step_cells = walk_.step_cells;
    const uint32_t threads = walk_.block_threads, blocks = ceil_div(args_.threads, threads);
    return cuda::launch(kernel, all, {blocks, threads, threads * walk_.cells() * kCellBytes},
                        stream);
  }

 private:
  // Lists a buffered operand for loading, and points `args` at its cells in the SharedBuffer.
  void assign_cells(SourceArgs<F>& args, const Source& source, ChannelRange channels) const {
    const auto move_to = [&](BufferedArgs<F>& buffered, const std::vector<int>& operands, int cells,
                             Access access) {
      const size_t i =
          std::find(operands.begin(), operands.end(), source.operand) - operands.begin();
      if (i == operands.size()) return;
      buffered.entries[i] = {args, channels};
      args.access = access;
      args.cell = buffered.first_cell + i * cells;
    };
    move_to(args_.streams, walk_.streams, walk_.slabs, Access::kBufferedStream);
    move_to(args_.fixed, walk_.fixed, walk_.vector_cells,
            walk_.dim == 0 ? Access::kBufferedSplat : Access::kBufferedVector);
  }

  const ArgsPacker<F> packer_;
  const GradientPlan& plan_;
  const Walk& walk_;
  WalkArgs<F>& args_;
};

template <class F>
cudaError_t pack_and_launch(const ElementwiseGradientPlan& plan, const Walk& walk,
                            void* partial_sums, Stream stream) {
  ElementwiseGradientArgs<F> args;
  const GradientPacker<F> packer(plan, walk, args.walk);
  packer.pack(args.relu_result, plan.relu_result);
  args.activation = narrowed<typename F::Real>(plan.activation);
  args.post_scale = plan.post_scale;
  args.term_count = plan.terms.size();
  args.fold = plan.fold;
  for (int t = 0; t < args.term_count; ++t) {
    packer.pack(args.terms[t].term, plan.terms[t], plan.fold);
    packer.pack(args.terms[t].x, plan.term_outputs[t].x);
    packer.pack(args.terms[t].scale, plan.term_outputs[t].scale);
    packer.pack(args.terms[t].bias, plan.term_outputs[t].bias);
    packer.pack(args.terms[t].weight, plan.term_outputs[t].weight);
  }
  const auto kernel = GradientKernels<F>::elementwise(plan.fold, is_linear(plan, walk));
  return packer.launch(kernel, args, partial_sums, stream);
}

template <class F>
cudaError_t pack_and_launch(const LpNormGradientPlan& plan, const Walk& walk, void* partial_sums,
                            Stream stream) {
  LpNormGradientArgs<F> args;
  const GradientPacker<F> packer(plan, walk, args.walk);
  packer.pack(args.x, plan.x);
  packer.pack(args.weight, plan.weight);
  packer.pack(args.inverse, plan.inverse);
  packer.pack(args.pull, plan.pull);
  packer.pack(args.power_sum, plan.power_sum);
  packer.pack(args.dot, plan.dot);
  packer.pack(args.dx, plan.dx);
  packer.pack(args.dweight, plan.dweight);
  args.p = plan.p;
  return packer.launch(GradientKernels<F>::normalize(), args, partial_sums, stream);
}

template <class Plan>
cudaError_t launch_in_format(const Plan& plan, const Walk& walk, void* sums, Stream stream) {
  if (plan.in_double) return pack_and_launch<ScalarDouble>(plan, walk, sums, stream);
  if (walk.width == 8) return pack_and_launch<Aligned8>(plan, walk, sums, stream);
  if (walk.width == 4) return pack_and_launch<Aligned4>(plan, walk, sums, stream);
  return pack_and_launch<ScalarFloat>(plan, walk, sums, stream);
}

}  // namespace

cudaError_t launch_gradient(const ElementwiseGradientPlan& plan, const Walk& walk, void* sums,
                            Stream stream) {
  return launch_in_format(plan, walk, sums, stream);
}

cudaError_t launch_gradient(const LpNormGradientPlan& plan, const Walk& walk, void* sums,
                            Stream stream) {
  return launch_in_format(plan, walk, sums, stream);
}

}  // namespace ne::cuda
