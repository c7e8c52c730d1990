// What a backward kernel returns for the gradients that are summed.
#pragma once

#include <ATen/core/Tensor.h>

#include "plan/gradient_plan.h"

namespace ne {

// One for each sink, undefined unless it is summed. A tensor has a leading dimension, then the
// geometry's from the outermost. The leading one and those that are summed may have any size.
using PartialSums = std::vector<at::Tensor>;

inline at::DimVector partial_shape(const PerDim& sizes, int rank, int64_t leading = 1) {
  at::DimVector shape = {leading};
  shape.append(sizes.rend() - rank, sizes.rend());
  return shape;
}

}  // namespace ne
