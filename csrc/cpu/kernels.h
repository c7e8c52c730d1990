// The CPU kernels' entry points. The build compiles this folder once for each instruction
// set, with CPU_CAPABILITY naming the namespace, as ATen does.
#pragma once

#include <c10/util/FunctionRef.h>

#include "plan/channel_norm_plan.h"
#include "plan/checksum_plan.h"
#include "plan/derivation_plan.h"
#include "plan/gradient_plan.h"
#include "plan/lp_norm_plan.h"
#include "plan/row_norm_plan.h"

namespace ne::cpu {

// Returns zeroed memory for one gradient's partial sums: `parts` dense arrays of the given sizes.
using AllocateSums = c10::function_ref<double*(GradOutputId, const PerDim& sizes, int64_t parts)>;

}  // namespace ne::cpu

#define NE_DECLARE_CPU_KERNELS(instruction_set)                         \
  namespace ne::cpu::instruction_set {                                  \
  void run(const ElementwisePlan& plan);                                \
  void run(const LpNormPlan& plan);                                     \
  void run(const ChecksumPlan& plan);                                   \
  void run(const DerivationPlan& plan);                                 \
  void run(const ChannelNormPlan& plan, ChannelPass pass);              \
  void run(const RowNormPlan& plan, int64_t parts, double* partials);   \
  void run(const ElementwiseGradientPlan& plan, AllocateSums allocate); \
  void run(const LpNormGradientPlan& plan, AllocateSums allocate);      \
  }

NE_DECLARE_CPU_KERNELS(DEFAULT)
NE_DECLARE_CPU_KERNELS(AVX2)
NE_DECLARE_CPU_KERNELS(AVX512)
