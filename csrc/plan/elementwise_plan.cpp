#include "plan/elementwise_plan.h"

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
  // The kernels' fastest loops have scales but no weights.
  for (TermPlan& term : terms) {
    if (!term.is_affine() && term.activation.is_identity()) std::swap(term.weight, term.scale);
  }
  hoist_activation(terms, post_scale, activation);
}

}  // namespace ne
