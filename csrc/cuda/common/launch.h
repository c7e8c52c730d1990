// The hardware limits that hold on every GPU, and the way host code launches a kernel.
//
// The .cu files only hand out kernel addresses. The code that chooses a kernel and packs its
// arguments is plain C++, so it can be tested without a GPU, in tests/native.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace ne::cuda {

constexpr int kWarp = 32;
constexpr int kSectorBytes = 32;                    // the smallest unit that the memory writes
constexpr int kMaxSharedBytes = 48 << 10;           // the shared memory that any GPU gives a block
constexpr int kMaxRequestedSharedBytes = 64 << 10;  // and the most that any gives on request
constexpr int kCellBytes = 16;                      // a cell is the unit of a thread's SharedBuffer

// A kernel that takes one argument, of type Args.
template <class Args>
struct Kernel {
  const void* address;
};

template <class Args>
Kernel<Args> handle_of(void (*kernel)(Args)) {
  return {reinterpret_cast<const void*>(kernel)};
}

// All callers must ask the same for one kernel, or a thread could lower another's limit.
template <class Args>
void allow_shared_bytes(Kernel<Args> kernel, int bytes) {
  cudaFuncSetAttribute(kernel.address, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

struct Stream {
  cudaStream_t handle;
  bool overlaps_kernels;  // as early_launch.cuh describes
};

struct LaunchShape {
  uint32_t blocks, threads, shared_bytes;
  uint32_t cluster_blocks = 1;  // more than one needs sm_90
  // The kernel may start before the previous one ends, where the stream allows it.
  bool starts_early = false;

  LaunchShape early() const { return {blocks, threads, shared_bytes, cluster_blocks, true}; }
};

template <class Args>
cudaError_t launch(Kernel<Args> kernel, const Args& args, const LaunchShape& shape, Stream stream) {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config = {shape.blocks, shape.threads, shape.shared_bytes, stream.handle,
                               attributes};
  if (shape.cluster_blocks > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {shape.cluster_blocks, 1, 1};
  }
  if (shape.starts_early && stream.overlaps_kernels) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  void* arguments[] = {const_cast<Args*>(&args)};
  cudaLaunchKernelExC(&config, kernel.address, arguments);
  return cudaGetLastError();
}

}  // namespace ne::cuda
