// From a plan to the elementwise kernel's arguments and launch.
#pragma once

#include "cuda/common/args_packer.cuh"
#include "cuda/elementwise/generic_kernel.cuh"

namespace ne::cuda {

template <class F, class S>
cudaError_t launch_generic_schedule(const ElementwisePlan& plan, cudaStream_t stream) {
  const ArgsPacker<F> packer = ArgsPacker<F>::for_slabs(plan.geometry, S::kSlabs);
  GenericArgs<F, S::kCapacity> args;
  packer.pack_header(args, plan);
  for (int t = 0; t < args.term_count; ++t) packer.pack(args.terms[t], plan.terms[t], plan.fold);
  return launch_over_slab<F>(generic_kernel<F, S>, args, GenericThread<F, S>::kCells, stream);
}

template <class F>
cudaError_t launch_generic(const ElementwisePlan& plan, cudaStream_t stream) {
  using Schedules = tuning::GenericSchedules<F>;
  if (plan.is_lone_term())
    return launch_generic_schedule<F, typename Schedules::LoneTerm>(plan, stream);
  if (plan.terms.size() <= 2)
    return launch_generic_schedule<F, typename Schedules::TwoTerms>(plan, stream);
  return launch_generic_schedule<F, typename Schedules::ManyTerms>(plan, stream);
}

}  // namespace ne::cuda
