// Launches the derivation kernel, and provides the flags by which it reports to the host.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <cstring>

#include "backends/cuda.h"
#include "backends/cuda_limits.h"
#include "cuda/derivation/derivation.h"

namespace ne::cuda {

void run(const DerivationPlan& plan, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  C10_CUDA_CHECK(launch_derivation(plan, current_stream(device)));
}

uint8_t* next_host_flag(at::Device device) {
  constexpr size_t kFlags = 4096;
  // They are never freed, since a caller's CUDA graph may write one long after its model has gone.
  static uint8_t* const flags = [&] {
    const c10::cuda::CUDAGuard guard(device);
    void* memory = nullptr;
    C10_CUDA_CHECK(cudaHostAlloc(&memory, kFlags, cudaHostAllocPortable | cudaHostAllocMapped));
    return static_cast<uint8_t*>(std::memset(memory, 0, kFlags));
  }();
  static std::atomic<size_t> handed_out = 0;
  return flags + handed_out++ % kFlags;
}

}  // namespace ne::cuda
