// What a call's backward kernel is asked for. Lists here have an entry for each of the call's
// slots, in the order of each_slot.
#pragma once

#include "dispatch/layout.h"

namespace ne {

using ArgFlags = c10::SmallVector<bool, 16>;
using ArgTensors = std::vector<at::Tensor>;

struct BackwardRequest {
  at::Tensor grad;
  at::Tensor result;       // only if the call saves_result
  Layout<int64_t> layout;  // of the result
  ArgFlags wanted;
  // Of the tensors as they were given: one that was not saved has a stand-in of its shape.
  c10::ArrayRef<at::ScalarType> dtypes;
};

}  // namespace ne
