// From a plan and its walk to a backward kernel's arguments and launch.
#pragma once

#include "cuda/args_packer.h"
#include "cuda/elementwise_gradient.cuh"
#include "cuda/normalize_gradient.cuh"

namespace ne::cuda {

template <class F>
class GradientPacker : public ArgsPacker<F> {
 public:
  GradientPacker(const GradientPlan& plan, const Walk& walk)
      : ArgsPacker<F>(plan.geometry, {walk.dim, walk.stripes * (walk.dim == 0 ? F::kWidth : 1)},
                      plan.geometry.sizes),
        plan_(plan),
        walk_(walk) {}

  using ArgsPacker<F>::pack;

  void pack(SinkArgs<F>& args, SinkId id) const {
    args = {};
    if (id == kUnwanted) return;
    pack(args.target, Source{0, plan_.sinks[id].operand}, 0);
    args.slot = walk_.slots[id];
  }

  template <class Args>
  cudaError_t launch(Args& args, void* partial_sums, cudaStream_t stream) const {
    const Geometry& geometry = plan_.geometry;
    WalkArgs<F>& walk = args.walk;
    pack(walk.grid);
    pack(walk.grad, plan_.grad, 0);
    walk.partial_sums = static_cast<typename F::Real*>(partial_sums);
    walk.slots = walk_.slot_count;
    walk.lanes = walk_.lanes;
    walk.stripes = walk_.stripes;
    walk.inner = walk_.dim == 0 ? 1 : geometry.elements_below(walk_.dim) / F::kWidth;
    walk.along = geometry.sizes[walk_.dim] / (walk_.dim == 0 ? F::kWidth : 1);
    walk.by_inner = Divider::by(walk.inner);
    walk.by_stripes = Divider::by(walk.stripes);
    walk.threads = geometry.numel() / F::kWidth / walk.along * walk.stripes;
    walk.partials = geometry.numel() / geometry.sizes[walk_.dim] * walk_.partials();
    walk.grid.slab_size = walk.stripes * walk.inner * F::kWidth;
    const unsigned blocks = ceil_div(walk.threads, walk_.block_threads);
    gradient_kernel<F><<<blocks, walk_.block_threads, walk_.shared_bytes, stream>>>(args);
    return cudaGetLastError();
  }

 private:
  const GradientPlan& plan_;
  const Walk& walk_;
};

template <class F>
cudaError_t GradientLauncher<F>::launch(const ElementwiseGradientPlan& plan, const Walk& walk,
                                        void* partial_sums, cudaStream_t stream) {
  const GradientPacker<F> packer(plan, walk);
  ElementwiseGradientArgs<F> args;
  packer.pack(args.relu_result, plan.relu_result, 0);
  args.activation = narrowed<typename F::Real>(plan.activation);
  args.post_scale = plan.post_scale;
  args.term_count = plan.terms.size();
  args.fold = plan.fold;
  for (int t = 0; t < args.term_count; ++t) {
    packer.pack(args.terms[t].term, plan.terms[t], plan.fold);
    packer.pack(args.terms[t].x, plan.term_sinks[t].x);
    packer.pack(args.terms[t].scale, plan.term_sinks[t].scale);
    packer.pack(args.terms[t].bias, plan.term_sinks[t].bias);
    packer.pack(args.terms[t].weight, plan.term_sinks[t].weight);
  }
  return packer.launch(args, partial_sums, stream);
}

template <class F>
cudaError_t GradientLauncher<F>::launch(const NormalizeGradientPlan& plan, const Walk& walk,
                                        void* partial_sums, cudaStream_t stream) {
  const GradientPacker<F> packer(plan, walk);
  NormalizeGradientArgs<F> args;
  packer.pack(args.x, plan.x, 0);
  packer.pack(args.weight, plan.weight, 0);
  packer.pack(args.inverse, plan.inverse, 0);
  packer.pack(args.pull, plan.pull, 0);
  packer.pack(args.power_sum, plan.power_sum);
  packer.pack(args.dot, plan.dot);
  packer.pack(args.dx, plan.dx);
  packer.pack(args.dweight, plan.dweight);
  args.p = plan.p;
  return packer.launch(args, partial_sums, stream);
}

}  // namespace ne::cuda
