// Puts a call into autograd's graph.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace ne {

// `forward` computes the call's result; in place, that is the call's first tensor.
template <class Call>
at::Tensor record(Call& call, c10::function_ref<at::Tensor()> forward, bool in_place = false);

}  // namespace ne
