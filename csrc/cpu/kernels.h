// The CPU kernels' entry points. The build compiles cpu/*_kernel.cpp once for each instruction
// set, with CPU_CAPABILITY naming the namespace, as ATen does.
#pragma once

#include "plan/elementwise_plan.h"
#include "plan/normalize_plan.h"

namespace ne::cpu {

namespace DEFAULT {
void run(const ElementwisePlan& plan);
void run(const NormalizePlan& plan);
}  // namespace DEFAULT

namespace AVX2 {
void run(const ElementwisePlan& plan);
void run(const NormalizePlan& plan);
}  // namespace AVX2

namespace AVX512 {
void run(const ElementwisePlan& plan);
void run(const NormalizePlan& plan);
}  // namespace AVX512

}  // namespace ne::cpu
