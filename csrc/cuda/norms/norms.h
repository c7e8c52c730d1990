// The kernels of the norms that take a mean and a variance. There are two ways to walk a tensor,
// and each pass of each norm is a short function on top of one of them.
//
// Batch and group norm walk columns (column_walk.cuh). The tensor is seen as a matrix in which
// every column has one scale and one shift (it lies within one cell; see channel_norm_plan.h). A
// thread keeps one vector of columns, and goes down the rows, so its coefficients and sums stay in
// registers:
//
//   (128,64,56,56) channels_last  401408 rows of 64 columns, a column for each channel
//   the same with 21 channels     8 pixels make a row of 168 columns, which is whole vectors
//   (4,128,512,512) NCHW          each map is 32768 rows of 8 columns
//   batch norm of (128,512,7,7)   128 rows of 25088 columns, since the maps are no whole vectors
//
// In training, each direction takes three launches: sums, a small kernel that turns them into
// coefficients (math/group_statistics.h), and a pass that writes the result.
//
// The commonest batch norms have shorter kernels for the same walk (pixel_kernels.cuh).
//
// Layer and RMS norm walk rows (row_walk.cuh). A few threads hold a row in registers, so each
// direction reads its inputs once. For rows of 768 halves, a warp holds 3 vectors in each thread.
//
// The forward pass of a small group, layer or RMS norm is one direct kernel (direct_kernels.cuh).
#pragma once

#include <optional>

#include "cuda/common/launch.h"
#include "math/group_statistics.h"
#include "plan/row_norm_plan.h"

namespace ne::cuda {

// What the columns of the matrix are: the first two examples above, the third, and the last.
enum class ColumnsAre : uint8_t { kChannels, kOneVectorOfAMap, kWholeSample };

struct ColumnTiling {
  ColumnsAre columns;
  int width;  // elements in a vector
  // The columns are numbered over three dimensions, innermost first. column_tiling.cpp says what
  // they are.
  int64_t sizes[3];
  int64_t rows;
  int across, down;  // a block has this many vectors of columns, and this many threads on each
  int64_t tiles;     // blocks that lie side by side
  int splits;        // blocks that share the rows
  int64_t parts;     // partial sums that each cell gets
};

ColumnTiling tile_by_columns(const ChannelNormPlan& plan, ChannelPass pass, int multiprocessors);

// If the plan has sums to take in this pass, `partials` has room for `tiling.parts` for each cell.
cudaError_t launch_channel_pass(const ChannelNormPlan& plan, ChannelPass pass,
                                const ColumnTiling& tiling, SumPair* partials, Stream stream);

struct PixelTiling {
  uint32_t rows, vectors;                // of the matrix of pixels and channels
  uint32_t across, down, tiles, splits;  // as above. Each split leaves a partial sum.
};

// Returns nothing unless the pass suits the pixel kernels.
std::optional<PixelTiling> tile_by_pixels(const ChannelNormPlan& plan, ChannelPass pass,
                                          int multiprocessors);
cudaError_t launch_channel_pass(const ChannelNormPlan& plan, ChannelPass pass,
                                const PixelTiling& tiling, SumPair* partials, Stream stream);

// The small kernel that ends a summing pass. It writes no map, and waits for the kernel before it
// before it lets the next one start. So that one may read its maps before it waits itself.
cudaError_t launch_groups(const ChannelNormPlan& plan, ChannelPass pass, const SumPair* partials,
                          int64_t parts, Stream stream);

struct RowTiling {
  int width;
  int lanes;  // threads that share a row: a power of two up to a warp, or whole warps
  int teams;  // rows that a block works on at once
  // A row that the threads cannot hold is read in chunks, once for each step of the norm.
  bool is_chunked;
  int64_t chunks, blocks;
};

RowTiling tile_by_rows(const RowNormPlan& plan, int multiprocessors);

// A plan with a `grad` is a backward pass. It fills `partials`, in the arithmetic's type, as
// [tiling.blocks][plan.parameter_grads][plan.length].
cudaError_t launch_row_norm(const RowNormPlan& plan, const RowTiling& tiling, void* partials,
                            Stream stream);

// These launch nothing, and return nothing, unless the plan is a forward pass that suits them.
std::optional<cudaError_t> launch_if_direct(const RowNormPlan& plan, Stream stream);
std::optional<cudaError_t> launch_if_direct(const ChannelNormPlan& plan, int most_cluster_blocks,
                                            Stream stream);

}  // namespace ne::cuda
