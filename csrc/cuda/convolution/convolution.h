// Convolutions of channels_last maps that apply the chain behind them as they write.
//
// A dense convolution is a product of two matrices, whose rows are the pixels' windows and the
// filters. warp_tile.cuh multiplies them on tensor cores, and three kernels feed it:
//
//   direct    loads from global memory into registers, for layers so small that latency counts
//   resident  keeps a block's filters in shared memory, for thin layers on large maps; it can also
//             gather single elements, as a stem with three channels needs
//   staged    passes both matrices through shared memory, for all that lies between
//
// A depthwise convolution has kernels of its own, for its gradients too. All sums are in float32
// and in a fixed order.
#pragma once

#include <optional>
#include <vector>

#include "cuda/common/divider.h"
#include "cuda/common/launch.h"
#include "plan/convolution_plan.h"

namespace ne::cuda {

// A chunk is the part of a row that feeds two MMAs. A stage holds two chunks of each row.
constexpr int kChunkBytes = 64, kStageBytes = 2 * kChunkBytes;
constexpr int kLargestGatheredSide = 15;  // of a window that reaches into the padding
constexpr int kMostConvolutionSharedBytes = (99 << 10) - kStageBytes;

// How a convolution is divided among blocks, warps and threads.
struct ConvolutionTiling {
  // Of a dense one, an index into tuning's variants. Of a depthwise one, its form.
  int variant;
  // The warps of a direct block, or the blocks of a staged cluster, that share one sum. Of a
  // depthwise one, the rows that a thread makes.
  int splits;
  // The tiles of a direct block, or the slices of filters of a resident block. Of a depthwise one,
  // the most threads in a block.
  int group;
};

struct ConvolutionDevice {
  int architecture;  // for which the kernels were compiled, such as 90
  int multiprocessors, cluster_blocks;
};

struct DenseArgs {
  ConvolutionPlan plan;
  int32_t pixels, filter_bytes, channel_bytes;
  // Blocks, or a direct block's tiles, are numbered along the filters first.
  uint32_t splits, group, columns;
  Divider by_splits, by_columns, by_width, by_height, by_channel_bytes, by_window_width;
};

// A block has `vectors` threads along the channels for each of `strips` strips. `parts` blocks
// share a group of channels: those of one sample, or for the taps' sums those of all samples.
struct DepthwiseArgs {
  ConvolutionPlan plan;
  ConvolutionAxis down, across;  // that the strips follow
  // If not null, it gets [samples, parts, channels] partial sums of the result. The taps' sums are
  // `parts` times the weight's gradient followed by the bias's.
  float* sums;
  uint32_t vectors, strips, rows, groups, parts, strips_across, sample_strips;
  Divider by_vectors, by_groups, by_parts, by_strips_across, by_sample_strips;
};

struct SqueezeArgs {
  SqueezePlan plan;
  uint32_t columns, teams;  // A team of threads adds up every `teams`th part, four channels each.
  Divider by_columns;
};

// They are compiled for each type, and exist only for windows and strides that have tilings.
template <DType kType>
struct ConvolutionKernels {
  static Kernel<DenseArgs> dense(int variant);
  static Kernel<DepthwiseArgs> depthwise(int size, int stride, int form);
  static Kernel<SqueezeArgs> squeeze();
};

// All that can run the plan, for tests and for the benchmark that the choice rests on.
std::vector<ConvolutionTiling> dense_tilings(const ConvolutionPlan&, const ConvolutionDevice&);
std::vector<ConvolutionTiling> depthwise_tilings(const ConvolutionPlan&);
// The fastest of those by a rule of the shape, if there is any.
std::optional<ConvolutionTiling> choose_dense(const ConvolutionPlan&, const ConvolutionDevice&);
std::optional<ConvolutionTiling> choose_depthwise(const ConvolutionPlan&, const ConvolutionDevice&);
// For the gradients of the weight and the bias, from a plan whose `out` is the result's gradient.
std::optional<ConvolutionTiling> choose_tap_sums(const ConvolutionPlan&, const ConvolutionDevice&);

cudaError_t launch_convolution(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
                               const ConvolutionDevice& device, Stream stream);
// The caller may then set `sums`.
DepthwiseArgs depthwise_args(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
                             const ConvolutionDevice& device);
cudaError_t launch_depthwise(const DepthwiseArgs& args, const ConvolutionTiling& tiling,
                             Stream stream);
cudaError_t launch_squeeze(const SqueezePlan& plan, Stream stream);

// Calls visitor with the ConvolutionKernels of this type.
template <class Visitor>
auto visit_convolution_kernels(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat32) return visitor(ConvolutionKernels<DType::kFloat32>());
  if (dtype == DType::kFloat16) return visitor(ConvolutionKernels<DType::kFloat16>());
  return visitor(ConvolutionKernels<DType::kBFloat16>());
}

}  // namespace ne::cuda
