// What a backward kernel returns for the gradients that are summed.
#pragma once

#include <ATen/core/Tensor.h>

#include "plan/gradient_plan.h"

namespace ne {

// Holds a tensor for each gradient output, undefined unless that gradient is summed. Its shape is
// one leading dimension and then the geometry's, outermost first. The leading and the summed
// dimensions may have any size, since the caller adds them up.
using PartialSums = std::vector<at::Tensor>;

inline at::DimVector partial_shape(const PerDim& sizes, int rank, int64_t leading = 1) {
  at::DimVector shape = {leading};
  shape.append(sizes.rend() - rank, sizes.rend());
  return shape;
}

}  // namespace ne
