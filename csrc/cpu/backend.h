// Runs plans with the instruction set that ATen uses, which ATEN_CPU_CAPABILITY can lower.
#pragma once

#include "plan/elementwise_plan.h"
#include "plan/normalize_plan.h"

namespace ne::cpu {

// "DEFAULT", "AVX2" or "AVX512".
const char* instruction_set();

void run(const ElementwisePlan& plan);
void run(const NormalizePlan& plan);

}  // namespace ne::cpu
