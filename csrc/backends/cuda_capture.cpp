// CUDA graphs without PyTorch's CUDAGraph, whose capture stops other threads from drawing random
// numbers. _fusion/replay/gpu.py chooses the stream and the memory pool.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "backends/cuda.h"

namespace ne::cuda {
namespace {

template <class Allocator>
auto mark_capture(Allocator* allocator, c10::DeviceIndex device, bool has_begun)
    -> decltype(allocator->markCaptureBegin(device)) {
  has_begun ? allocator->markCaptureBegin(device) : allocator->markCaptureEnd(device);
}

// Earlier releases of PyTorch assume a capture whenever allocations go to a private pool.
void mark_capture(void*, c10::DeviceIndex, bool) {}

}  // namespace

void begin_capture(at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  // The stricter modes would cancel the capture when the garbage collector frees some memory.
  C10_CUDA_CHECK(
      cudaStreamBeginCapture(c10::cuda::getCurrentCUDAStream(), cudaStreamCaptureModeRelaxed));
  mark_capture(c10::cuda::CUDACachingAllocator::get(), device.index(), true);
}

Graph end_capture(at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaError_t error = cudaStreamEndCapture(c10::cuda::getCurrentCUDAStream(), &graph);
  mark_capture(c10::cuda::CUDACachingAllocator::get(), device.index(), false);
  if (error == cudaSuccess) {
    error = cudaGraphInstantiateWithFlags(&executable, graph, 0);
    cudaGraphDestroy(graph);
  }
  C10_CUDA_CHECK(error);
  const auto destroy = [](void* own) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(own)); };
  return {std::shared_ptr<void>(executable, destroy), device};
}

void replay(const Graph& graph) {
  const c10::cuda::CUDAGuard guard(graph.device);
  C10_CUDA_CHECK(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph.executable.get()),
                                 c10::cuda::getCurrentCUDAStream()));
}

}  // namespace ne::cuda
