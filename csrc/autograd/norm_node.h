// Puts a batch, group, layer or RMS norm into autograd's graph.
#pragma once

#include <c10/util/FunctionRef.h>

#include "norms/norms.h"

namespace ne {

// Runs `forward`, and attaches the backward node to its results.
Norm::Results record(const Norm& call, c10::function_ref<Norm::Results()> forward);

// How the back end connects a batch or group norm to its neighbours, so that no pass is spent on
// adding, splitting or joining maps or their gradients.
struct Wiring {
  OptionalTensor addend;
  std::vector<int64_t> widths;       // the channels of each piece of the result
  std::vector<OptionalTensor> into;  // where each is to be written
};

// Gives the pieces, then each of them again, and then x again. A second reader takes the second
// name, so that autograd brings its gradient here instead of adding it to the first.
// Computes nothing if the call needs the formula.
std::optional<std::vector<at::Tensor>> run_wired(Norm call, const Wiring& wiring);

}  // namespace ne
