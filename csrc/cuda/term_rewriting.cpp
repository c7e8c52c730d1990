// Rewrites a plan's terms into the forms that the CUDA kernels read fastest.
#include <algorithm>

#include "cuda/kernels.h"

namespace ne::cuda {
namespace {

bool is_broadcast(const Geometry& geometry, const Source& source) {
  if (source.is_number()) return true;
  const auto first = geometry.operands[source.operand].strides.begin();
  return std::count(first, first + geometry.rank, 0) > 0;
}

// Whether one read serves a whole vector, or all slabs.
bool repeats_within_thread(const Geometry& geometry, const Source& source) {
  if (source.is_number()) return true;
  const PerDim& strides = geometry.operands[source.operand].strides;
  return strides[0] == 0 || strides[geometry.rank - 1] == 0;
}

// x + b[C] and x * gate become one term with a bias or a scale: the fewer the terms, the more
// elements a thread has in flight.
void absorb_broadcast_term(ElementwisePlan& plan) {
  std::vector<TermPlan>& terms = plan.terms;
  const bool is_sum = plan.fold == Fold::kSum;
  if (terms.size() != 2 || !(is_sum || plan.fold == Fold::kProd)) return;
  if (!terms[0].is_plain() || !terms[1].is_plain()) return;
  if (!is_broadcast(plan.geometry, terms[1].x)) {
    if (!is_broadcast(plan.geometry, terms[0].x)) return;
    std::swap(terms[0], terms[1]);
  }
  // A bias of 0 counts as none, but adding 0 turns -0 into 0.
  if (is_sum && terms[1].x.is_number() && terms[1].x.number == 0) return;
  (is_sum ? terms[0].bias : terms[0].scale) = terms[1].x;
  terms.pop_back();
  plan.fold = Fold::kSum;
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
  absorb_broadcast_term(plan);
  for (TermPlan& term : plan.terms) move_into_scale(plan.geometry, term);
}

}  // namespace ne::cuda
