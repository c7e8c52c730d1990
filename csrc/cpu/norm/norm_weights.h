#pragma once

#include <vector>

#include "cpu/common/block_io.h"
#include "plan/normalize_plan.h"

namespace ne::cpu::CPU_CAPABILITY {

// A weight for each element of a sum over one dimension.
inline std::vector<float> weights_of(const NormalizePlan& plan) {
  const int64_t channels = plan.summed.sizes[0];
  std::vector<float> weights(channels, plan.weight_number);
  if (plan.has_weight_tensor()) {
    const Operand& weight = plan.summed.operands[NormalizePlan::kWeight];
    read_block(weights.data(), {weight.data, weight.dtype, channels, weight.strides[0]});
  }
  return weights;
}

}  // namespace ne::cpu::CPU_CAPABILITY
