// Packs a derivation's jobs into the arguments of as few launches as possible.
#include <algorithm>
#include <map>

#include "cuda/derivation/derivation.h"
#include "cuda/tuning.h"
#include "plan/geometry.h"

namespace ne::cuda {
namespace {

int indices_in_block(const DerivationPlan& plan, const DerivationJob& job) {
  using namespace tuning::derivation;
  if (job.columns == 0) return kThreads;
  constexpr int kWarps = kThreads / kWarp;
  const int64_t row_bytes = int64_t{job.columns} * size_of(plan.operands[job.first_operand].dtype);
  return kWarps * std::clamp<int64_t>(kFoldedBytes / kWarps / row_bytes, 1, kMostRowsOfAWarp);
}

}  // namespace

cudaError_t launch_derivation(const DerivationPlan& plan, Stream stream) {
  using Args = DerivationArgs;
  for (size_t next = 0; next < plan.jobs.size();) {
    Args args = {plan.failures + next * plan.failure_stride, plan.failure_stride};
    std::map<int, int> packed_steps;  // Most jobs share their steps with others.
    int steps = 0, operands = 0;
    uint32_t blocks = 0;
    for (; next < plan.jobs.size() && args.job_count < Args::kJobs; ++next) {
      DerivationJob job = plan.jobs[next];
      const auto [place, is_new] = packed_steps.try_emplace(job.first_step, steps);
      if (operands + job.operands > Args::kOperands || steps + is_new * job.steps > Args::kSteps)
        break;
      const int indices = indices_in_block(plan, job);
      std::copy_n(&plan.steps[job.first_step], is_new * job.steps, args.steps + steps);
      std::copy_n(&plan.operands[job.first_operand], job.operands, args.operands + operands);
      job.first_step = place->second, job.first_operand = operands;
      args.first_blocks[args.job_count] = blocks, args.indices_in_block[args.job_count] = indices;
      args.jobs[args.job_count++] = job;
      steps += is_new * job.steps, operands += job.operands;
      blocks += ceil_div(job.length, indices);
    }
    const cudaError_t status =
        launch(derivation_kernel_handle(), args, {blocks, tuning::derivation::kThreads, 0}, stream);
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

}  // namespace ne::cuda
