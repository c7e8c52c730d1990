#include "plan/elementwise_plan.h"

#include <algorithm>
#include <utility>

namespace ne {

void hoist_activation(std::vector<TermPlan>& terms, double post_scale, Activation& activation) {
  if (terms.size() == 1 && !terms[0].is_weighted() && !terms[0].is_narrow() && post_scale == 1 &&
      activation.is_identity()) {
    std::swap(activation, terms[0].activation);
  }
}

void ElementwisePlan::simplify() {
  geometry.simplify();
  // The fastest loops have scales but no weights, so a weight becomes the scale where it can.
  for (TermPlan& term : terms) {
    if (!term.is_affine() && term.activation.is_identity()) std::swap(term.weight, term.scale);
  }
  hoist_activation(terms, post_scale, activation);
}

void ElementwisePlan::absorb_broadcast_term() {
  const auto is_broadcast = [&](const Source& source) {
    if (source.is_number()) return true;
    const auto first = geometry.operands[source.operand].strides.begin();
    return std::count(first, first + geometry.rank, 0) > 0;
  };
  const bool is_sum = fold == Fold::kSum;
  if (terms.size() != 2 || !(is_sum || fold == Fold::kProd)) return;
  if (!terms[0].is_plain() || !terms[1].is_plain()) return;
  if (!is_broadcast(terms[1].x)) {
    if (!is_broadcast(terms[0].x)) return;
    std::swap(terms[0], terms[1]);
  }
  // A bias of 0 counts as none, but adding 0 turns -0 into 0.
  if (is_sum && terms[1].x.is_number() && terms[1].x.number == 0) return;
  (is_sum ? terms[0].bias : terms[0].scale) = terms[1].x;
  terms.pop_back();
  fold = Fold::kSum;
}

}  // namespace ne
