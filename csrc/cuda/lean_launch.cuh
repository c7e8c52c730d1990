// From a plan to the lean kernel's arguments and launch, if it suits that kernel.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/args_packer.cuh"
#include "cuda/lean_kernel.cuh"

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
  packer.pack(args.out, Source{0, /*operand=*/0}, 0);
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
  packer.pack(args.grid);
  args.activation = narrowed<float>(plan.activation);
  args.identity = plan.fold == Fold::kSum    ? -0.0f
                  : plan.fold == Fold::kProd ? 1
                  : plan.fold == Fold::kMax  ? -INFINITY
                                             : INFINITY;
  args.post_scale = plan.post_scale;
  args.term_count = plan.terms.size();
  args.fold = plan.fold;

  constexpr int kThreads = tuning::kElementwiseThreads;
  const unsigned blocks = ceil_div(args.grid.slab_size, kThreads * F::kWidth);
  constexpr int kSharedBytes = LeanThread<F, S>::kPlaces * kPlaceBytes * kThreads;
  lean_kernel<F, S><<<blocks, kThreads, kSharedBytes, stream>>>(args);
  return cudaGetLastError();
}

template <class F>
std::optional<cudaError_t> launch_lean(const ElementwisePlan& plan, cudaStream_t stream) {
  using Schedules = tuning::LeanSchedules;
  if constexpr (F::kRagged) {
    if (plan.terms.size() > 2) return std::nullopt;
    return launch_lean_schedule<F, Schedules::TwoRaggedTerms>(plan, stream);
  } else {
    if (plan.terms.size() <= 2) return launch_lean_schedule<F, Schedules::TwoTerms>(plan, stream);
    return launch_lean_schedule<F, Schedules::ManyTerms>(plan, stream);
  }
}

}  // namespace ne::cuda
