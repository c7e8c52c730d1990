// What autograd asks of a call's backward kernel. Each list here has an entry for every tensor
// argument of the call, defined or not, in the order of each_tensor_arg.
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
  // The arguments' original types. An argument that was not saved is replaced by a stand-in that
  // has its shape, but grad's type.
  c10::ArrayRef<at::ScalarType> dtypes;
};

}  // namespace ne
