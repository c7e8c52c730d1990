// Rewrites a plan's terms into the forms that the CUDA kernels read fastest.
#include <utility>

#include "cuda/elementwise/elementwise.h"

namespace ne::cuda {
namespace {

// Whether one read serves a whole vector, or all slabs.
bool repeats_within_thread(const Geometry& geometry, const Source& source) {
  if (source.is_number()) return true;
  const PerDim& strides = geometry.operands[source.operand].strides;
  return strides[0] == 0 || strides[geometry.rank - 1] == 0;
}

// A scale is read once for all of a thread's vectors. Where a term has none, a broadcast input
// trades places with its 1.
void move_into_scale(const Geometry& geometry, TermPlan& term) {
  if (term.scale.is_number() && term.scale.number == 1 && repeats_within_thread(geometry, term.x)) {
    std::swap(term.x, term.scale);
  }
}

}  // namespace

void rewrite_terms(ElementwisePlan& plan) {
  plan.absorb_broadcast_term();
  for (TermPlan& term : plan.terms) move_into_scale(plan.geometry, term);
}

}  // namespace ne::cuda
