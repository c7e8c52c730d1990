#include "plan/elementwise_plan.h"

#include <algorithm>

namespace ne {
namespace {

bool is_broadcast(const Geometry& geometry, const Source& source) {
  if (source.is_number()) return true;
  const auto first = geometry.operands[source.operand].strides.begin();
  return std::count(first, first + geometry.rank, 0) > 0;
}

// x + b[C] and x * gate become one term with a bias or a scale: the fewer the terms, the more
// elements a GPU thread has in flight.
void absorb_broadcast_term(ElementwisePlan& plan) {
  std::vector<TermPlan>& terms = plan.terms;
  const bool is_sum = plan.fold == Fold::kSum;
  if (terms.size() != 2 || !(is_sum || plan.fold == Fold::kProd)) return;
  if (!terms[0].is_plain() || !terms[1].is_plain()) return;
  if (!is_broadcast(plan.geometry, terms[1].x)) {
    if (!is_broadcast(plan.geometry, terms[0].x)) return;
    std::swap(terms[0], terms[1]);
  }
  (is_sum ? terms[0].bias : terms[0].scale) = terms[1].x;
  terms.pop_back();
  plan.fold = Fold::kSum;
}

}  // namespace

void hoist_activation(std::vector<TermPlan>& terms, double post_scale, Activation& activation) {
  if (terms.size() == 1 && !terms[0].is_weighted() && !terms[0].is_narrow() && post_scale == 1 &&
      activation.is_identity()) {
    std::swap(activation, terms[0].activation);
  }
}

void ElementwisePlan::simplify() {
  geometry.simplify();
  absorb_broadcast_term(*this);
  hoist_activation(terms, post_scale, activation);
}

}  // namespace ne
