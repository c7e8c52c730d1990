// From a plan to the lean kernel's arguments and launch, if it suits that kernel.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/common/args_packer.cuh"
#include "cuda/elementwise/affine_kernel.cuh"

namespace ne::cuda {

// Notes a scale's or a bias's data. False unless it is neutral, or read just like the others.
template <class F>
bool pack_lean_factor(const char*& data, SourceArgs<F>& others, SourceArgs<F> factor,
                      float neutral) {
  if (factor.access == Access::kNumber) return data = nullptr, factor.number == neutral;
  if (factor.access == Access::kStream) factor.access = Access::kVector;
  if (others.access == Access::kNumber) others = factor;
  data = factor.data;
  return factor.access == others.access && factor.dtype == others.dtype &&
         factor.slab_stride == others.slab_stride &&
         std::equal(factor.jumps, factor.jumps + F::kRank, others.jumps);
}

template <class F, class S>
std::optional<cudaError_t> launch_lean_schedule(const ElementwisePlan& plan, cudaStream_t stream) {
  const ArgsPacker<F> packer = ArgsPacker<F>::for_slabs(plan.geometry, S::kSlabs);
  LeanArgs<F, S::kCapacity> args = {};
  packer.pack_header(args, plan);
  for (size_t t = 0; t < plan.terms.size(); ++t) {
    TermArgs<F> term;
    packer.pack(term, plan.terms[t], Fold::kSum);
    LeanTermArgs<F>& lean =
        args.terms[t] = {term.x, nullptr, nullptr, term.cover, term.blank, term.coeff};
    const bool is_readable =
        term.x.access == Access::kStream || (F::kRagged && term.x.access == Access::kGather);
    if (!term.is_just_added || !is_readable || term.x.dtype != args.out.dtype ||
        !pack_lean_factor(lean.scale, args.factors, term.scale, 1) ||
        !pack_lean_factor(lean.bias, args.factors, term.bias, 0)) {
      return std::nullopt;
    }
  }
  const SourceArgs<F>& factors = args.factors;
  if (factors.access != Access::kNumber &&
      (plan.fold != Fold::kSum ||
       (factors.dtype != DType::kFloat32 && factors.dtype != args.out.dtype) ||
       (factors.access != Access::kSplat && factors.slab_stride != 0))) {
    return std::nullopt;
  }
  // The factors' loads know no tail, which a piece of a tensor beyond 32 bits can have.
  if (factors.access == Access::kVector && plan.geometry.numel() % F::kWidth != 0)
    return std::nullopt;
  args.identity = plan.fold == Fold::kSum    ? -0.0f
                  : plan.fold == Fold::kProd ? 1
                  : plan.fold == Fold::kMax  ? -INFINITY
                                             : INFINITY;
  return launch_over_slab<F>(lean_kernel<F, S>, args, LeanThread<F, S>::kPlaces, stream);
}

template <class F>
std::optional<cudaError_t> launch_lean(const ElementwisePlan& plan, cudaStream_t stream) {
  using Schedules = tuning::LeanSchedules;
  if constexpr (F::kRagged) {
    if (plan.terms.size() > 2) return std::nullopt;
    return launch_lean_schedule<F, Schedules::TwoRaggedTerms>(plan, stream);
  } else {
    if (plan.is_lone_term()) return launch_lean_schedule<F, Schedules::LoneTerm>(plan, stream);
    if (plan.terms.size() <= 2) return launch_lean_schedule<F, Schedules::TwoTerms>(plan, stream);
    return launch_lean_schedule<F, Schedules::ManyTerms>(plan, stream);
  }
}

}  // namespace ne::cuda
