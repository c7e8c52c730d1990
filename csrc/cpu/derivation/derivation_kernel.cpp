// Runs a derivation on one thread, since its vectors are short. Each step takes many indices at
// once, so that choosing the step costs little.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>

#include "cpu/kernels.h"
#include "math/derivation.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

constexpr int kDerivedLanes = 64;

// Calls visitor with a pointer to the operand's element or row at this index, in its own type.
template <class Visitor>
NE_INLINE void visit_derived(const DerivationOperand& operand, int64_t index, Visitor&& visitor) {
  char* const data = operand.data + index * operand.stride;
  if (operand.dtype == DType::kFloat32) return visitor(reinterpret_cast<float*>(data));
  if (operand.dtype == DType::kFloat64) return visitor(reinterpret_cast<double*>(data));
  if (operand.dtype == DType::kFloat16) return visitor(reinterpret_cast<c10::Half*>(data));
  visitor(reinterpret_cast<c10::BFloat16*>(data));
}

// Returns the folded row's sum of squares.
float fold_row(const DerivationOperand* operands, const DerivationJob& job, int row, float factor) {
  const int channels = job.columns / job.taps;
  float squares = 0;
  visit_derived(operands[0], row, [&](const auto* weights) {
    visit_derived(operands[1], row, [&](auto* folded) {
      for (int c = 0; c < job.columns; ++c) {
        const float product =
            static_cast<float>(weights[c % channels * job.taps + c / channels]) * factor;
        folded[c] = product, squares += product * product;
      }
    });
  });
  return squares;
}

bool job_fails(const DerivationPlan& plan, const DerivationJob& job) {
  const DerivationOperand* const operands = &plan.operands[job.first_operand];
  double results[kMostDerivationSteps][kDerivedLanes];
  const auto round = [](DType dtype, float value) -> double {
    if (dtype == DType::kFloat32) return value;
    return dtype == DType::kFloat16 ? float{c10::Half(value)} : float{c10::BFloat16(value)};
  };
  bool has_failed = false;
  for (int first = 0; first < job.length; first += kDerivedLanes) {
    const int lanes = std::min(kDerivedLanes, job.length - first);
    const auto load = [&](int operand, double* values) {
      visit_derived(operands[operand], first, [&](const auto* data) {
        const int64_t step = operands[operand].stride / int{sizeof(*data)};
        for (int i = 0; i < lanes; ++i) values[i] = data[i * step];
      });
    };
    const auto store = [&](int operand, const double* values) {
      visit_derived(operands[operand], first,
                    [&](auto* data) { std::copy_n(values, lanes, data); });
    };
    has_failed |=
        run_steps(&plan.steps[job.first_step], job.steps, lanes, results, load, store, round);
    for (int i = 0; job.columns > 0 && i < lanes; ++i) {
      const float squares = fold_row(operands, job, first + i, results[job.factor][i]);
      has_failed |=
          job.faintest > 0 && misfits_float16(squares, job.columns, results[job.faintest][i]);
    }
  }
  return has_failed;
}

}  // namespace

void run(const DerivationPlan& plan) {
  for (size_t j = 0; j < plan.jobs.size(); ++j) {
    if (job_fails(plan, plan.jobs[j])) plan.failures[j * plan.failure_stride] = 1;
  }
}

}  // namespace ne::cpu::CPU_CAPABILITY
