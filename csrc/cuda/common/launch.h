// The hardware limits that hold on every GPU, and the way host code launches a kernel.
//
// The .cu files only hand out kernel addresses. The code that chooses a kernel and packs its
// arguments is plain C++, so it can be tested without a GPU, in tests/native.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace ne::cuda {

constexpr int kWarp = 32;
constexpr int kSectorBytes = 32;           // the smallest unit that the memory writes
constexpr int kMaxSharedBytes = 48 << 10;  // the shared memory that any GPU gives a block
constexpr int kCellBytes = 16;             // a cell is the unit of a thread's SharedBuffer

// A kernel that takes one argument, of type Args.
template <class Args>
struct Kernel {
  const void* address;
};

template <class Args>
Kernel<Args> handle_of(void (*kernel)(Args)) {
  return {reinterpret_cast<const void*>(kernel)};
}

struct LaunchShape {
  uint32_t blocks, threads, shared_bytes;
  uint32_t cluster_blocks = 1;  // more than one needs sm_90
  // The kernel may start before the previous one ends. This needs sm_90 too, and no cluster.
  bool starts_early = false;
};

template <class Args>
cudaError_t launch(Kernel<Args> kernel, const Args& args, const LaunchShape& shape,
                   cudaStream_t stream) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {shape.cluster_blocks, 1, 1};
  if (shape.starts_early) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config = {
      shape.blocks, shape.threads, shape.shared_bytes,
      stream,       &attribute,    shape.cluster_blocks > 1 || shape.starts_early};
  void* arguments[] = {const_cast<Args*>(&args)};
  cudaLaunchKernelExC(&config, kernel.address, arguments);
  return cudaGetLastError();
}

}  // namespace ne::cuda
