// The backward kernels write the gradients of full-sized operands, and sum those of broadcast ones,
// in one pass and without atomics.
//
// The elements are seen as [outer, along, inner], where `along` is the dimension that most
// gradients are summed over. A thread walks one stripe of it, which is every n-th vector, and adds
// up as it goes. For the gradient of a bias of x (N,C,H,W):
//
//   channels_last, [1, NHW, C]: stripe 5 of 100 has 8 channels of the pixels 5, 105, 205...,
//                               and leaves 8 partial sums
//   NCHW, [NC, HW, 1]:          a stripe has every 32nd vector of a map, and a warp leaves one sum
//
// The caller adds up the partial sums. A thread keeps its own in its SharedBuffer. The elementwise
// gradients also copy the next step's vectors there while they work on this step's.
#pragma once

#include <optional>

#include "cuda/common/launch.h"
#include "plan/gradient_plan.h"

namespace ne::cuda {

// Says how a backward kernel's threads walk a plan. A step is the few vectors of its stripe that a
// thread handles at once. An accumulator is a thread's running sum for one gradient output.
struct Walk {
  int dim;     // the dimension that the stripes run along
  int width;   // elements in a vector
  int slabs;   // vectors in a step
  int bundle;  // indices of `dim` that count as one, so that they make whole vectors
  int64_t stripes;
  int lanes;  // threads of a warp that leave one partial sum together; 0 unless dim is 0
  int block_threads;
  int accumulator_count;
  std::vector<int> accumulators;  // each gradient output's accumulator, or -1 if it is not summed

  // A thread's SharedBuffer holds its accumulators, then the fixed operands, which are constant
  // along a stripe, and then the streams of two steps. These lists index the geometry's operands.
  std::vector<int> fixed, streams;
  int vector_cells;  // cells for one accumulator or fixed operand
  int step_cells;    // cells for one step of all streams

  int first_fixed_cell() const { return accumulator_count * vector_cells; }
  int first_stream_cell() const { return first_fixed_cell() + fixed.size() * vector_cells; }
  int cells() const { return first_stream_cell() + 2 * step_cells; }

  // Returns the size that `dim` has in the partial sums.
  int64_t partials() const { return dim == 0 ? stripes / lanes : stripes * bundle; }
};

// Picks a dimension, preferring the one that most gradient outputs are summed along.
int dim_to_walk(const GradientPlan& plan);
// Every summed output must be summed along `dim`. Returns nullopt if one launch cannot do the plan.
std::optional<Walk> plan_walk(const ElementwiseGradientPlan& plan, int dim);
std::optional<Walk> plan_walk(const LpNormGradientPlan& plan, int dim);
cudaError_t launch_gradient(const ElementwiseGradientPlan& plan, const Walk& walk, void* sums,
                            Stream stream);
cudaError_t launch_gradient(const LpNormGradientPlan& plan, const Walk& walk, void* sums,
                            Stream stream);

}  // namespace ne::cuda
