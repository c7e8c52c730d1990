// The fake derivation kernel checks that each job arrives once and whole, with blocks that cover
// it.
#include "cuda/derivation/derivation.h"

#include "harness.h"

namespace {

DerivationPlan given_plan;
size_t jobs_arrived;

void inspect_jobs(const DerivationArgs& args) {
  CHECK(args.failures == given_plan.failures + jobs_arrived * given_plan.failure_stride);
  for (int j = 0; j < args.job_count; ++j) {
    const DerivationJob &job = args.jobs[j], &given = given_plan.jobs.at(jobs_arrived++);
    const uint32_t end = j + 1 < args.job_count ? args.first_blocks[j + 1] : device.blocks;
    CHECK(end - args.first_blocks[j] == ceil_div(given.length, args.indices_in_block[j]));
    CHECK(args.indices_in_block[j] <= device.threads);
    CHECK(job.first_step + job.steps <= DerivationArgs::kSteps);
    CHECK(job.first_operand + job.operands <= DerivationArgs::kOperands);
    for (int s = 0; s < given.steps; ++s)
      CHECK(args.steps[job.first_step + s].number == given_plan.steps[given.first_step + s].number);
    for (int i = 0; i < given.operands; ++i)
      CHECK(args.operands[job.first_operand + i].stride == given.first_operand + i);
  }
}

}  // namespace

Kernel<DerivationArgs> ne::cuda::derivation_kernel_handle() {
  return fake_kernel<DerivationArgs, inspect_jobs>();
}

TEST(the_launches_of_a_derivation_hold_each_job_once) {
  static uint8_t failures[1000];
  for (int draw = 0; draw < 300; ++draw) {
    given_plan = {{}, {}, {}, failures, pick({0, 1})}, jobs_arrived = 0;
    const int new_steps_one_in = pick({1, 10, 1000}), operands = pick({2, 6, 30});
    DerivationJob job = {};
    for (int count = pick({1, 53, 257, 1000}); count > 0; --count) {
      if (job.steps == 0 || one_in(new_steps_one_in)) {
        job.first_step = given_plan.steps.size(), job.steps = pick({3, 14, kMostDerivationSteps});
        for (int s = 0; s < job.steps; ++s)
          given_plan.steps.push_back({StepKind::kNumber, 0, 0, double(job.first_step + s)});
      }
      job.first_operand = given_plan.operands.size(), job.operands = operands;
      for (int i = 0; i < operands; ++i)
        given_plan.operands.push_back({nullptr, job.first_operand + i, DType::kFloat16});
      job.length = pick({1, 8, 257, 2048}), job.columns = pick({0, 0, 27, 64, 4608, 100000});
      given_plan.jobs.push_back(job);
    }
    launch_derivation(given_plan, {});
    CHECK(jobs_arrived == given_plan.jobs.size());
  }
}
