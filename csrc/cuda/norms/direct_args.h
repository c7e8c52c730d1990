// The arguments of the norms' direct kernels (see common/direct.h). Their maps all have one type.
#pragma once

#include "cuda/common/divider.h"
#include "cuda/norms/norms.h"

namespace ne::cuda {

// Their elements lie side by side, and have the maps' type or are both float32. Either may be null.
struct DirectParameters {
  const char *weight, *bias;
};

// Its places are a sample and a pixel. The rows of a layer norm are the pixels of one sample.
using DirectMap = ChannelsLastMap<uint32_t, 2>;

// Whole warps share a row, with one vector in each thread.
struct DirectRowArgs {
  DirectMap x, residual, sum, out;
  DirectParameters parameters;
  uint32_t rows, vectors, row_threads, block_rows;
  Divider by_row_threads;
  float eps;
  bool subtracts_mean;
};

// A block or a cluster shares a group of a channels_last map. Its threads stand `across` vectors
// wide and `down` pixels high, and each takes tuning::kDirectGroupItems pixels, `down` apart.
struct DirectGroupArgs {
  DirectMap x, residual, out;
  DirectParameters parameters;
  uint32_t pixels, across, down, cluster_blocks, sample_groups;
  Divider by_across, by_cluster_blocks, by_sample_groups;
  float eps;
  ActivationOf<float> activation;
  bool adds_last;  // the residual, after the activation
  CellAffine<float>* affines;
  float* inverse_deviations;
};

Kernel<DirectRowArgs> direct_row_kernel_for(DType dtype, DType parameter_dtype);
// The width is 2 or more, and a vector has at most 16 bytes.
Kernel<DirectGroupArgs> direct_group_kernel_for(DType dtype, DType parameter_dtype, int width);

}  // namespace ne::cuda
