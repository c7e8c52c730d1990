// Launches the derivation kernel, and provides the flags and events by which the host hears of it.
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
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

Event record_event(at::Device device) {
  auto event = std::make_shared<c10::cuda::CUDAEvent>(cudaEventDisableTiming | cudaEventExternal);
  event->record(c10::cuda::getCurrentCUDAStream(device.index()));
  return {std::move(event)};
}

void synchronize(const Event& event) {
  // Otherwise the wait would fail while another thread captures a graph, and cancel that capture.
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  static_cast<const c10::cuda::CUDAEvent*>(event.handle.get())->synchronize();
}

}  // namespace ne::cuda
