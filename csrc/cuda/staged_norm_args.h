// The arguments of the staged normalisation kernel, which takes the dense tensors whose odd sizes
// leave the other one without vectors. It copies a tile to shared memory in aligned vectors, works
// on single elements there, and copies it back. A tensor is seen as (samples, channels, pixels):
//
//   channels of (N,2048,7,7) float16:  a tile is 293 channels of a sample; 7 make a cluster
//   21 channels in channels_last:      each pixel is a sample, and a tile is 768 of them
#pragma once

#include "cuda/divider.h"
#include "cuda/kernels.h"

namespace ne::cuda {

// What a block can have on every GPU, and on those with clusters, less the cluster's barrier.
constexpr int kUsualSharedBytes = kMaxSharedBytes - 16, kClusterSharedBytes = (99 << 10) - 16;

struct Extents {
  int64_t samples;
  int32_t channels, pixels;
};

struct StagedNormArgs {
  const void* x;
  void* out;
  const void* weight;  // of x's type or float; null if it is a number
  bool weight_has_x_type;
  int32_t weight_step;  // from channel to channel: 0 or 1
  float weight_number, p, eps;

  Extents tensor;
  int32_t tile_samples, tile_channels;  // a tile of several samples has them whole
  uint32_t splits;                      // blocks that share the channels
  Divider by_pixels;

  // A sum is shared by `lanes` threads, and a block works on `slots` sums at a time. Their order
  // is the one that avoids bank conflicts.
  int32_t lanes, slots;
  enum class Order : uint8_t { kSlotsFirst, kEvenSlotsFirst, kLanesFirst } order;
  Divider by_first;

  // Shared memory has the tile, and then in floats: the weights, [lanes][sums_pitch] sums, and a
  // cluster's [splits][sums_pitch].
  int32_t weights_at, sums_at, mail_at, sums_pitch;
};

struct StagedNormLaunch {
  StagedNormArgs args;
  DType dtype;
  uint32_t blocks, threads, shared_bytes;
};

// Gives nothing unless the plan suits the kernel.
std::optional<StagedNormLaunch> stage_normalize(const NormalizePlan& plan, bool has_clusters);
cudaError_t launch_staged(const StagedNormLaunch& launch, cudaStream_t stream);

}  // namespace ne::cuda
