// One launch runs all jobs of a derivation; plan/derivation_plan.h says what those are.
//
// The jobs travel in the kernel's arguments, so the device keeps nothing between calls. A block
// takes some indices of one job, with a thread for each. In a fold its warps then take the rows.
// For ResNet-50 that makes about 1,500 blocks, most of which fold 32 KB of weights.
#pragma once

#include "cuda/common/launch.h"
#include "plan/derivation_plan.h"

namespace ne::cuda {

struct DerivationArgs {
  static constexpr int kJobs = 256, kOperands = 1152, kSteps = 256;

  uint8_t* failures;
  int32_t failure_stride, job_count;
  uint32_t first_blocks[kJobs];
  uint16_t indices_in_block[kJobs];
  DerivationJob jobs[kJobs];
  DerivationStep steps[kSteps];
  DerivationOperand operands[kOperands];
};

Kernel<DerivationArgs> derivation_kernel_handle();

// Takes several launches only if the jobs do not fit the arguments of one.
cudaError_t launch_derivation(const DerivationPlan& plan, Stream stream);

}  // namespace ne::cuda
