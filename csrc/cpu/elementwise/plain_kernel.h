#pragma once

#include "plan/elementwise_plan.h"

namespace ne::cpu::CPU_CAPABILITY {

// Does nothing, and gives false, unless the plan suits the plain kernel.
bool run_plainly(const ElementwisePlan& plan);

}  // namespace ne::cpu::CPU_CAPABILITY
