// The plain kernel takes a copy, or one cheap step on two float32 inputs, if all operands are
// dense. Only memory limits their speed, and AMD's prefetchers serve a bare loop best, so it uses
// neither groups nor software prefetches.
#include <ATen/cpu/vec/functional.h>

#include "cpu/common/block_io.h"
#include "cpu/common/parallel.h"
#include "cpu/elementwise/elementwise.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

bool has_plain_dense_terms(const ElementwisePlan& plan) {
  const auto is_dense = [&](const Operand& operand) {
    return operand.strides[0] == 1 && operand.dtype == plan.out().dtype;
  };
  const auto suits = [&](const TermPlan& term) {
    return term.is_plain() && !term.x.is_number() &&
           is_dense(plan.geometry.operands[term.x.operand]);
  };
  return plan.geometry.rank == 1 && plan.post_scale == 1 && is_dense(plan.out()) &&
         std::all_of(plan.terms.begin(), plan.terms.end(), suits);
}

template <class T>
const T* input_of(const ElementwisePlan& plan, int term) {
  return reinterpret_cast<const T*>(plan.geometry.operands[plan.terms[term].x.operand].data);
}

void copy_input(const ElementwisePlan& plan) {
  const int64_t size = size_of(plan.out().dtype);
  parallel_for(0, plan.geometry.numel(), tuning::kGrain, [&](int64_t first, int64_t end) {
    std::memmove(plan.out().data + first * size, input_of<char>(plan, 0) + first * size,
                 (end - first) * size);
  });
}

template <class Step>
void combine_pair(const ElementwisePlan& plan, Step step) {
  float* const out = reinterpret_cast<float*>(plan.out().data);
  const float *a = input_of<float>(plan, 0), *b = input_of<float>(plan, 1);
  parallel_for(0, plan.geometry.numel(), tuning::kGrain, [&](int64_t first, int64_t end) {
    at::vec::map2(step, out + first, a + first, b + first, end - first);
  });
}

}  // namespace

bool run_plainly(const ElementwisePlan& plan) {
  using V = Vec<float>;
  if (plan.terms.size() > 2 || !has_plain_dense_terms(plan)) return false;
  const bool is_bare = plan.activation.is_identity();
  const bool is_float_pair =
      plan.terms.size() == 2 && plan.out().dtype == DType::kFloat32 && !plan.in_double;
  const bool is_sum = is_float_pair && plan.fold == Fold::kSum;
  if (plan.terms.size() == 1 && is_bare) {
    copy_input(plan);
  } else if (is_sum && is_bare) {
    combine_pair(plan, [](V a, V b) { return a + b; });
  } else if (is_sum && plan.activation.kind == ActivationKind::kRelu) {
    combine_pair(plan, [](V a, V b) { return Lanes<V>::at_least(a + b, V(0)); });
  } else if (is_float_pair && is_bare && is_nary(plan.fold)) {
    visit_nary_fold<V>(plan.fold, [&](auto step) { combine_pair(plan, step); });
  } else {
    return false;
  }
  return true;
}

}  // namespace ne::cpu::CPU_CAPABILITY
