// Turns maps between NCHW and channels_last. A block passes a square tile through shared memory, so
// that it both reads and writes neighbouring elements. PyTorch's copy can do only one of the two.
#pragma once

#include "cuda/common/divider.h"
#include "cuda/common/launch.h"
#include "cuda/tuning.h"
#include "plan/transpose_plan.h"

namespace ne::cuda {

struct TransposeArgs {
  TransposePlan plan;
  uint32_t tiles_down, tiles_across;
  Divider by_tiles_down, by_tiles_across;
};

Kernel<TransposeArgs> transpose_kernel_for(int element_bytes);

inline cudaError_t launch_transpose(const TransposePlan& plan, Stream stream) {
  using namespace tuning::transpose;
  const uint32_t down = ceil_div(plan.rows, kSide), across = ceil_div(plan.columns, kSide);
  return launch(transpose_kernel_for(plan.element_bytes),
                {plan, down, across, Divider::by(down), Divider::by(across)},
                LaunchShape{plan.samples * down * across, kThreads, 0}.early(), stream);
}

}  // namespace ne::cuda
