// Shares a loop among PyTorch's threads.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

namespace ne::cpu {

// Calls body(first, end) on pieces of [begin, end), each of at least `grain` steps.
//
// at::parallel_for would compile an OpenMP region into this library. With clang, that starts a
// second OpenMP runtime, which disagrees with PyTorch's about the number and identity of threads.
template <class Body>
void parallel_for(int64_t begin, int64_t end, int64_t grain, Body body) {
  const auto call = [](int64_t first, int64_t last, void* context) {
    (*static_cast<Body*>(context))(first, last);
  };
  TORCH_CHECK(torch_parallel_for(begin, end, grain, call, &body) == AOTI_TORCH_SUCCESS,
              "torch_naryeltwise: a CPU kernel ran out of memory");
}

}  // namespace ne::cpu
