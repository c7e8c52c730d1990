// Launches the kernel that turns maps.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "backends/cuda.h"
#include "backends/cuda_limits.h"
#include "cuda/transpose/transpose.h"

namespace ne::cuda {

void run(const TransposePlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  C10_CUDA_CHECK(launch_transpose(plan, current_stream(device)));
}

}  // namespace ne::cuda
