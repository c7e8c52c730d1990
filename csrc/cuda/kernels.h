// The CUDA kernels' entry points. They launch on the current device and return the launch's status.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "plan/gradient_plan.h"
#include "plan/normalize_plan.h"

namespace ne::cuda {

constexpr int kWarp = 32;
constexpr int kSectorBytes = 32;           // the least that the memory writes
constexpr int kMaxSharedBytes = 48 << 10;  // of a block, on every GPU
constexpr int kMaxTermsPerLaunch = 32;
constexpr int kCellBytes = 16;  // of a thread's shelf in shared memory

// Into others of the same value, which the kernels read faster.
void rewrite_terms(ElementwisePlan& plan);
cudaError_t launch_elementwise(const ElementwisePlan& plan, cudaStream_t stream);

// Each path can do all that those before it can, more slowly. Only kTuned has vectors.
enum class NormalizePath : uint8_t {
  kTuned,    // p is 1 or 2, and the summed elements are one constant step apart
  kAnyP,     // any p, and an eps below float's range
  kStrided,  // any strides
};

// How a normalisation is divided among threads and blocks.
struct RegisterTiling {
  NormalizePath path;
  bool rows;       // neighbouring threads work on one sum
  int width;       // elements in a vector
  int lanes;       // threads of a block that share a sum
  int slots;       // sums, or vectors of sums, in a group
  int groups;      // in a block; each thread has a slot in all of them
  int items;       // vectors in a thread, for each group
  int64_t splits;  // blocks that share a sum
  bool one_pass;   // those blocks are a single one, or a cluster
};

// With tiling.one_pass, launch kWhole. Otherwise launch kPartialSums, which fills `sums` as
// [splits, kept elements]; add up its rows; and launch kApply with those totals.
enum class NormalizePass : uint8_t { kWhole, kPartialSums, kApply };

RegisterTiling tile_in_registers(const NormalizePlan& plan, bool has_clusters);
cudaError_t launch_register_tile(const NormalizePlan& plan, const RegisterTiling& tiling,
                                 NormalizePass pass, void* sums, cudaStream_t stream);

// Whether the current device runs a build of the kernels that has thread block clusters.
cudaError_t query_clusters(bool& has_clusters);

// How a backward kernel's threads walk a plan; backward.h has the picture.
struct Walk {
  int dim;
  int width;
  int slabs;   // vectors in a step
  int bundle;  // indices of `dim` that count as one, so that they make whole vectors
  int64_t stripes;
  int lanes;  // stripes that leave one partial sum together, if dim is 0
  int block_threads;
  int accumulator_count;
  std::vector<int> accumulators;  // of each sink among the partial sums, or -1

  // A thread's shelf has its sums, then the fixed operands, then the streams of two steps.
  std::vector<int> fixed, streams;
  int vector_cells;  // of a sum or a fixed operand
  int step_cells;    // of all streams together

  int first_fixed_cell() const { return accumulator_count * vector_cells; }
  int first_stream_cell() const { return first_fixed_cell() + fixed.size() * vector_cells; }
  int cells() const { return first_stream_cell() + 2 * step_cells; }

  // The size that `dim` has in the partial sums.
  int64_t partials() const { return dim == 0 ? stripes / lanes : stripes * bundle; }
};

// The dimension that most sinks are summed along. For plan_walk, all summed ones must be.
int dim_to_walk(const GradientPlan& plan);
std::optional<Walk> plan_walk(const ElementwiseGradientPlan& plan, int dim);
std::optional<Walk> plan_walk(const NormalizeGradientPlan& plan, int dim);
cudaError_t launch_gradient(const ElementwiseGradientPlan& plan, const Walk& walk, void* sums,
                            cudaStream_t stream);
cudaError_t launch_gradient(const NormalizeGradientPlan& plan, const Walk& walk, void* sums,
                            cudaStream_t stream);

}  // namespace ne::cuda
