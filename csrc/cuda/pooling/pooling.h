// Pooling of channels_last maps. PyTorch's own kernels for that move single elements.
#pragma once

#include <optional>

#include "cuda/common/divider.h"
#include "cuda/common/launch.h"
#include "plan/pooling_plan.h"

namespace ne::cuda {

// A thread makes one vector of the result, or in a backward pass one of the input's gradient.
struct WindowPoolArgs {
  WindowPoolPlan plan;
  uint32_t threads, width, height;
  Divider by_vectors, by_width, by_height, by_stride_down, by_stride_across;
};

// A block takes a strip of one sample, which is `across` vectors wide. The blocks of a cluster
// share that strip's pixels. Both numbers are powers of two.
struct MapMeanArgs {
  MapMeanPlan plan;
  uint32_t across, strips, cluster_blocks;
  Divider by_strips;
  float share;  // of one pixel
};

Kernel<WindowPoolArgs> window_pool_kernel_for(const WindowPoolPlan& plan);
Kernel<MapMeanArgs> map_mean_kernel_for(DType dtype);

// Each tensor must have fewer than 2^31 elements.
cudaError_t launch_window_pool(const WindowPoolPlan& plan, Stream stream);
// Launches nothing, and returns nothing, if too few blocks would have to read large maps.
std::optional<cudaError_t> launch_map_mean(const MapMeanPlan& plan, int multiprocessors,
                                           int most_cluster_blocks, Stream stream);

}  // namespace ne::cuda
