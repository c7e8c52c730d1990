// Runs plans on the current CUDA stream of the output's device.
#pragma once

#include <ATen/core/Tensor.h>

#include "plan/elementwise_plan.h"
#include "plan/normalize_plan.h"

namespace ne::cuda {

void run(const ElementwisePlan& plan, const at::Tensor& out);
void run(const NormalizePlan& plan, const at::Tensor& out);

}  // namespace ne::cuda
