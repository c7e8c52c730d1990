// The CPU kernels' entry points. The build compiles this folder once for each instruction
// set, with CPU_CAPABILITY naming the namespace, as ATen does.
#pragma once

#include "backends/partial_sums.h"
#include "plan/normalize_plan.h"

#define NE_DECLARE_CPU_KERNELS(instruction_set)         \
  namespace ne::cpu::instruction_set {                  \
  void run(const ElementwisePlan& plan);                \
  void run(const NormalizePlan& plan);                  \
  PartialSums run(const ElementwiseGradientPlan& plan); \
  PartialSums run(const NormalizeGradientPlan& plan);   \
  }

NE_DECLARE_CPU_KERNELS(DEFAULT)
NE_DECLARE_CPU_KERNELS(AVX2)
NE_DECLARE_CPU_KERNELS(AVX512)
