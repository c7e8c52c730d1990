#include "cuda/convolution/dense_shape.h"

#include <algorithm>

namespace ne::cuda {

DenseShape::DenseShape(const ConvolutionPlan& plan, const ConvolutionTiling& tiling,
                       const ConvolutionDevice& device)
    : variant(tuning::convolution::kDenseVariants[tiling.variant]) {
  using namespace tuning::convolution;
  const bool is_direct = variant.loader == Loader::kDirect;
  const bool is_staged = variant.loader == Loader::kStaged;
  const int64_t chunks = ceil_div(plan.filter_bytes(), kChunkBytes);
  pixels = 16 * variant.tall * (is_direct ? 1 : variant.warps_down);
  filters = 8 * variant.wide * (is_direct ? 1 : is_staged ? variant.warps_across : tiling.group);
  rows = ceil_div(plan.pixels(), pixels), columns = ceil_div(plan.filters, filters);
  warps = is_direct ? tiling.splits * tiling.group : variant.most_threads() / kWarp;
  shared_bytes = tiling.splits > 1 ? warps * variant.tall * variant.wide * kWarp * 16 : 0;
  const auto fitting = [&] {
    return std::clamp<int64_t>(kSharedBytesOfAMultiprocessor / shared_bytes, 1, variant.blocks);
  };
  if (is_direct) {
    blocks = ceil_div(rows * columns, tiling.group);
    resident_blocks = variant.warps_down * variant.blocks / warps;
    steps = ceil_div(chunks, tiling.splits * variant.ahead);
  } else if (is_staged) {
    blocks = rows * columns * tiling.splits, steps = ceil_div(ceil_div(chunks, 2), tiling.splits);
    // A cluster's sums lie behind the whole ring.
    const int64_t stages =
        tiling.splits > 1 ? variant.ahead : std::min<int64_t>(variant.ahead, steps);
    shared_bytes += stages * (pixels + filters) * kStageBytes;
    resident_blocks = fitting();
  } else {
    const int64_t table = variant.loader == Loader::kGathering ? 8 / size_of(plan.dtype) : 0;
    shared_bytes = (filters + table) * chunks * kChunkBytes;
    // Every block is resident from the start, and all walk about equally far.
    resident_blocks = fitting();
    const int64_t turns =
        ceil_div(rows, std::max<int64_t>(resident_blocks * device.multiprocessors / columns, 1));
    blocks = ceil_div(rows, turns) * columns, tiles = turns * tiling.group;
    steps = tiles * chunks + ceil_div(tiling.group * chunks, warps);
  }
}

}  // namespace ne::cuda
