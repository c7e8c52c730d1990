// Rewrites a plan's terms into the forms that the CUDA kernels read fastest.
#include <utility>

#include "cuda/elementwise/elementwise.h"

namespace ne::cuda {
namespace {

// Says whether one read of the source serves a whole vector, or all slabs.
bool repeats_within_thread(const Geometry& geometry, const Source& source) {
  if (source.is_number()) return true;
  const PerDim& strides = geometry.operands[source.operand].strides;
  return strides[0] == 0 || strides[geometry.rank - 1] == 0;
}

// A broadcast operand takes fewer loads as a scale than as an input. So in a term without a scale,
// it becomes the scale, and the input becomes the number 1.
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
