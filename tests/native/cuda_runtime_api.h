// Stands in for the CUDA runtime. A "kernel" is a host function that inspects its arguments.
#pragma once

#include <cstddef>

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum {
  cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaFuncAttributeMaxDynamicSharedMemorySize
};

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

struct cudaLaunchAttribute {
  int id;
  struct {
    dim3 clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

struct cudaFuncAttributes {
  int ptxVersion;
};

// The pretended device, and the launch that it is running.
struct FakeDevice {
  int ptx_version = 90, cluster_blocks = 8;
  size_t allowed_shared_bytes = 48 << 10;
  size_t blocks = 0, threads = 0, shared_bytes = 0, blocks_in_cluster = 0;
};
inline FakeDevice device;

void check_launch_limits();

inline cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** arguments) {
  device.blocks = config->gridDim.x, device.threads = config->blockDim.x;
  device.shared_bytes = config->dynamicSmemBytes;
  const bool has_clusters =
      config->numAttrs > 0 && config->attrs[0].id == cudaLaunchAttributeClusterDimension;
  device.blocks_in_cluster = has_clusters ? config->attrs[0].val.clusterDim.x : 1;
  check_launch_limits();
  reinterpret_cast<void (*)(const void*)>(const_cast<void*>(kernel))(arguments[0]);
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaError_t cudaFuncSetAttribute(const void*, int, int bytes) {
  return device.allowed_shared_bytes = bytes, cudaSuccess;
}

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return attributes->ptxVersion = device.ptx_version, cudaSuccess;
}

inline cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, const void*,
                                                        const cudaLaunchConfig_t*) {
  return *blocks = device.cluster_blocks, cudaSuccess;
}
