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

// A thread needs this many cells of shared memory for the inputs that it is loading.
template <class F, class S>
constexpr int kGenericCells = F::kScalar ? 0 : S::kSlabs * S::kInFlight;

// F is a Format, and S is a Schedule from tuning.h. instances/ lists the pairs that are compiled.
template <class F, class S>
struct GenericVariant {
  static Kernel<GenericArgs<F, S::kCapacity>> kernel();
};

}  // namespace ne::cuda
