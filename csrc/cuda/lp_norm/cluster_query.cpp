// Asks the device for the architecture of the kernels that it runs, and for its largest cluster,
// which is smaller on a slice of a partitioned GPU.
#include <algorithm>

#include "cuda/lp_norm/dense_lp_norm.h"
#include "cuda/lp_norm/register_tile_args.h"
#include "cuda/tuning.h"

namespace ne::cuda {

cudaError_t query_kernels(int& architecture, int& most_blocks) {
  most_blocks = 1;
  // This kernel's blocks are the hardest to place: no other has launch bounds as loose.
  const auto loosest = register_tile_kernel_for(DType::kFloat64, {LpNormPath::kStrided});
  const void* kernel = loosest.address;
  cudaFuncAttributes attributes = {};
  // The device may have clusters and still run PTX that was made for an older architecture.
  if (cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess && attributes.ptxVersion >= 90) {
    allow_shared_bytes(loosest, kMaxClusterSharedBytes);
    const cudaLaunchConfig_t largest = {1, tuning::kRegisterTileMaxThreads, kMaxClusterSharedBytes};
    cudaOccupancyMaxPotentialClusterSize(&most_blocks, kernel, &largest);
    most_blocks = std::max(most_blocks, 1);
  }
  architecture = attributes.ptxVersion;
  return cudaGetLastError();
}

}  // namespace ne::cuda
