// The direct kernels are for small tensors, where a kernel's time is its latency.
//
// The other kernels choose their types and activations at run time. Each such branch goes to code
// that is not in the instruction cache yet, and a load behind it starts late. That is lost in a
// large tensor's time, but makes 2 to 8 us of what could take 1.5. A direct kernel is compiled for
// its types, starts all of its loads at once, and gives each thread one or two vectors. Its code is
// short, since fetching a hundred more instructions costs about 0.3 us.
#pragma once

#include <atomic>

namespace ne::cuda {

// Tests clear this, to reach the general kernels with small tensors. That also turns off batch
// norm's pixel kernels. Upsampled maps keep the direct kernel at any size, since no other reads
// five dimensions in vectors.
inline std::atomic<bool> prefers_direct_kernels = true;

}  // namespace ne::cuda
