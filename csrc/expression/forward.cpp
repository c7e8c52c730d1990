// Runs an Expression's forward kernel.
#include "expression/term_planner.h"

namespace ne {

void Expression::run(const at::Tensor& out) const {
  ElementwisePlan plan;
  OperandList operands(plan.geometry, out.sizes(), out.strides(), operand_at(out), out.device());
  TermPlanner planner(*this, operands);
  plan.terms.reserve(terms.size());
  for (size_t t = 0; t < terms.size(); ++t) {
    if (const std::optional<TermPlan> term = planner.plan(t)) plan.terms.push_back(*term);
  }
  plan.fold = fold;
  plan.post_scale = post_scale;
  plan.activation = activation;
  plan.in_double = arithmetic() == at::kDouble;
  plan.simplify();
  launch(std::move(plan), out);
}

}  // namespace ne
