// Launches the derivation kernel, and provides the flags by which it reports to the host.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include <cstring>
#include <mutex>

#include "backends/cuda.h"
#include "backends/cuda_limits.h"
#include "cuda/derivation/derivation.h"

namespace ne::cuda {

void run(const DerivationPlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  C10_CUDA_CHECK(launch_derivation(plan, current_stream(device)));
}

uint8_t* next_host_flag(at::Device device) {
  constexpr size_t kFlagsInPage = 4096;
  static std::mutex mutex;
  static uint8_t *next = nullptr, *end = nullptr;
  const std::lock_guard lock(mutex);
  if (next == end) {
    // It is never freed, since a caller's CUDA graph may write it long after its model has gone.
    const c10::cuda::CUDAGuard guard(device);
    void* page = nullptr;
    C10_CUDA_CHECK(cudaHostAlloc(&page, kFlagsInPage, cudaHostAllocPortable | cudaHostAllocMapped));
    next = static_cast<uint8_t*>(std::memset(page, 0, kFlagsInPage));
    end = next + kFlagsInPage;
  }
  return next++;
}

}  // namespace ne::cuda
