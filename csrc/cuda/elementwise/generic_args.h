// The arguments of the generic kernel, which takes any plan.
#pragma once

#include "cuda/elementwise/elementwise.h"

namespace ne::cuda {

template <class F, int kCapacity>
struct GenericArgs {
  GridArgs<F> grid;
  SourceArgs<F> out;
  bool out_splits_sectors;
  ActivationOf<typename F::Real> activation;
  typename F::Real post_scale;
  int32_t term_count;
  Fold fold;
  TermArgs<F> terms[kCapacity];
};

// The cells of shared memory that a thread needs for the inputs that are on their way.
template <class F, class S>
constexpr int kGenericCells = F::kScalar ? 0 : S::kSlabs * S::kInFlight;

// instances/ lists the formats and schedules that are compiled.
template <class F, class S>
struct GenericVariant {
  static Kernel<GenericArgs<F, S::kCapacity>> kernel();
};

}  // namespace ne::cuda
