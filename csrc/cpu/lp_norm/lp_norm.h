// The CPU's Lp norm kernels sum a part of the input, and scale it while it is still in the cache.
// The order of every sum depends on the shape alone, never on the number of threads.
//
// For the norm over the channels of (8,512,38,38):
//
//   NCHW           strips.h takes a strip of 128 pixels through all 512 channels
//   channels_last  rows.h takes 4 pixels at a time, each a row of 512 channels
//
// lp_norm_kernel.cpp chooses between them, and has a general kernel for all other plans.
#pragma once

#include <vector>

#include "cpu/common/block_io.h"
#include "plan/lp_norm_plan.h"

namespace ne::cpu::CPU_CAPABILITY {

// Returns a weight for each element of a sum over one dimension.
inline std::vector<float> weights_of(const LpNormPlan& plan) {
  const int64_t channels = plan.summed.sizes[0];
  std::vector<float> weights(channels, plan.weight_number);
  if (plan.has_weight_tensor()) {
    const Operand& weight = plan.summed.operands[LpNormPlan::kWeight];
    read_block(weights.data(), {weight.data, weight.dtype, channels, weight.strides[0]});
  }
  return weights;
}

}  // namespace ne::cpu::CPU_CAPABILITY
