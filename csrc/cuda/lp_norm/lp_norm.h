// The Lp norm kernels compute an LpNormPlan and read the input only once: a block loads a tile,
// sums it, and scales the tile that it still holds. From sm_90 on, the blocks of a cluster can
// share one sum. Where even a cluster cannot hold a sum, the input is read twice.
//
// There are three kernels, which differ in where the tile waits and how it is aligned:
//
//   register tile   (N,512,38,38) in float32: a block holds 64 channels of 128 pixels in registers,
//                   and a cluster of 8 blocks covers the 512 channels. It takes any plan.
//   unaligned NCHW  (N,512,75,75): maps of odd size start at odd addresses, but every eighth
//                   channel starts alike, so a thread takes those in aligned vectors.
//   shared tile     255 channels in channels_last: no vector lines up with a pixel, so a tile is
//                   copied to shared memory in vectors, and read there element by element.
#pragma once

#include <optional>

#include "cuda/common/launch.h"
#include "plan/lp_norm_plan.h"

namespace ne::cuda {

// Asks for which architecture the current device's kernels were compiled, and how many blocks it
// can run as one cluster. That is 1 without clusters.
cudaError_t query_kernels(int& architecture, int& most_blocks);

// Each path can do all that those before it can, more slowly. Only kTuned has vectors.
enum class LpNormPath : uint8_t {
  kTuned,    // p is 1 or 2, and the summed elements are one constant step apart
  kAnyP,     // any p, and an eps below float's range
  kStrided,  // any strides
};

// Says how the register tile kernel divides a plan among threads and blocks.
//
// A block's threads form a grid of slots by lanes. A thread's slot says which sum of the tile it
// works on, and the lanes of a slot share that sum's elements. The vectors that a thread holds are
// its items. A sum is a row if its elements are neighbours in memory, and otherwise a column; a
// vector then spans several columns. register_tile_args.h has examples.
struct RegisterTiling {
  LpNormPath path;
  bool rows;       // The sums are rows, so neighbouring threads work on one sum.
  int width;       // elements in a vector
  int lanes;       // threads of a block that share a sum
  int slots;       // sums, or vectors of sums, in a group
  int groups;      // sets of slots in a tile; a thread has the same slot in each
  int items;       // vectors in a thread, for each group
  int64_t splits;  // blocks that share a sum
  bool one_pass;   // Those blocks fit in one cluster, or there is only one.
};

// With tiling.one_pass, launch kWhole. Otherwise launch kPartialSums, which fills `sums` as
// [splits, kept elements]; add up its rows; and launch kApply with those totals.
enum class LpNormPass : uint8_t { kWhole, kPartialSums, kApply };

RegisterTiling tile_in_registers(const LpNormPlan& plan, int most_blocks);
cudaError_t launch_register_tile(const LpNormPlan& plan, const RegisterTiling& tiling,
                                 LpNormPass pass, void* sums, Stream stream);

// Launches one of the other two kernels, if it is faster for the plan than this tiling would be.
std::optional<cudaError_t> launch_if_dense(const LpNormPlan& plan, const RegisterTiling& tiling,
                                           int most_blocks, Stream stream);

}  // namespace ne::cuda
