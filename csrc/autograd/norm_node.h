// Puts a batch, group, layer or RMS norm into autograd's graph.
#pragma once

#include <c10/util/FunctionRef.h>

#include "norms/norms.h"

namespace ne {

// Runs `forward`, and attaches the backward node to its results.
Norm::Results record(const Norm& call, c10::function_ref<Norm::Results()> forward);

}  // namespace ne
