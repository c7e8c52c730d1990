// The CPU's elementwise kernels compute an ElementwisePlan in one pass over memory.
//
// The output is cut into tiles, and the threads share the tiles. Within a tile, a few SIMD vectors
// at a time go through the whole formula in registers. For relu(bn(x) + y) with a contiguous x of
// shape (8,64,14,14), the plan has the sizes (196,64,8): a row is one map, which has one scale and
// one bias, and the row kernel takes up to 42 rows as a tile.
//
// generic_kernel.cpp takes any plan, since it copies awkward operands into dense buffers that fit
// the L1 cache. It first offers the plan to the faster plain_kernel.cpp and row_kernel.cpp.
#pragma once

#include "plan/elementwise_plan.h"

namespace ne::cpu::CPU_CAPABILITY {

// Each does nothing, and returns false, unless the plan suits it.
bool run_plainly(const ElementwisePlan& plan);  // a copy, or a cheap fold of few float32 inputs
bool run_by_rows(const ElementwisePlan& plan);  // sums of x * scale + bias, as in the example

}  // namespace ne::cpu::CPU_CAPABILITY
