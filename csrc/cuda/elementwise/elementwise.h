// The elementwise kernels compute an ElementwisePlan in one pass over memory.
//
// The output's elements are numbered in memory order, and cut into a few equal parts, the slabs,
// usually along the outermost dimension. A thread takes one 16-byte vector from each slab, at the
// same position. For x of shape (8,64,7,7), cut into four slabs of two samples:
//
//   the thread at element 40 also has the vectors at 6312, 12584 and 18856
//
// All four lie in the same channel, so the thread works out its position once and loads a scale
// once. Vectors run across the ends of rows, so a 7x7 map still moves 16 bytes at a time.
//
// dispatch.cpp chooses among three kernels. The affine kernel takes the commonest formula,
// activation(sum of x * scale + bias), with few branches. The generic kernel takes any plan. The
// direct kernel has no slabs, and takes one or two terms where the tensors are small.
#pragma once

#include "cuda/common/launch.h"
#include "cuda/common/operand_args.h"

namespace ne::cuda {

// Rewrites the terms into others of the same value, which the kernels read faster.
void rewrite_terms(ElementwisePlan& plan);

// The plan may have at most kMaxTermsPerLaunch terms.
cudaError_t launch_elementwise(const ElementwisePlan& plan, Stream stream);

}  // namespace ne::cuda
