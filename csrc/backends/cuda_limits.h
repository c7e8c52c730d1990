// What a GPU offers, as far as the tilings depend on it.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/CallOnce.h>

#include "cuda/lp_norm/lp_norm.h"

namespace ne::cuda {

struct DeviceLimits {
  int architecture;  // for which the kernels that it runs were compiled
  int multiprocessors, cluster_blocks;
  bool overlaps_kernels;
};

// The device must be the current one. It is asked only once.
inline const DeviceLimits& limits_of(c10::DeviceIndex device) {
  static c10::once_flag asked[C10_COMPILE_TIME_MAX_GPUS];
  static DeviceLimits answers[C10_COMPILE_TIME_MAX_GPUS];
  DeviceLimits& limits = answers[device];
  c10::call_once(asked[device], [&] {
    int driver = 0;
    C10_CUDA_CHECK(cudaDriverGetVersion(&driver));
    C10_CUDA_CHECK(
        cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, device));
    C10_CUDA_CHECK(query_kernels(limits.architecture, limits.cluster_blocks));
    // Graphs hold overlaps from CUDA 12.3 on.
    limits.overlaps_kernels = limits.architecture >= 90 && driver >= 12030;
  });
  return limits;
}

inline Stream current_stream(at::Device device) {
  return {c10::cuda::getCurrentCUDAStream(device.index()),
          limits_of(device.index()).overlaps_kernels};
}

}  // namespace ne::cuda
