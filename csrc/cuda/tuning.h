// The CUDA kernels' tuning constants. The figures compare the choices as shares of the memory
// ceiling, on an H200 in float16 with about 280 MB moved.
#pragma once

#include "cuda/elementwise_args.h"
#include "cuda/kernels.h"

namespace ne::cuda::tuning {

constexpr int kElementwiseThreads = 128;

struct LeanSchedules {
  using TwoTerms = Schedule<2, 2, 2, 8>;
  using TwoRaggedTerms = Schedule<2, 3, 2, 6>;
  using ManyTerms = Schedule<3, 2, round_up(kMaxTermsPerLaunch, 3), 6>;
};

template <class F>
struct Schedules {
  // silu(bn(x)): 97%; 93% with two slabs, or with 6 blocks.
  using LoneTerm = Schedule<1, 4, 1, 8>;
  // relu(bn(x) + y): 100%; 97% with four slabs. Gathers want more slabs to share their cost:
  // two batch norms over 255 channels_last channels gave 70% with three and 58% with two.
  using TwoTerms = Schedule<2, 3, 2, F::kRagged ? 5 : 6>;
  // A term's switches cost as much as two slabs' arithmetic. Six batch norms: 83%; 58% for groups
  // of three in two slabs; 45% for groups of four in one.
  using ManyTerms = Schedule<3, 4, kMaxTermsPerLaunch, F::kRagged ? 4 : 5>;
};

// 32 bytes of each input in flight; a float64 sum reaches the ceiling.
template <class Real>
struct Schedules<Format<Real, 1, false>> {
  static constexpr int kSlabs = 32 / sizeof(Real);
  using TwoTerms = Schedule<2, kSlabs, 2, 8>;
  using LoneTerm = TwoTerms;
  using ManyTerms = Schedule<1, kSlabs, kMaxTermsPerLaunch, 8>;
};

// Channels of (N,512,38,38): 84% for 256 threads in clusters, 82% for 512, 75% for 1024.
constexpr int kNormalizeThreads = 256;
// For sums that a full cluster of smaller blocks cannot hold.
constexpr int kNormalizeMaxThreads = 512;
constexpr int kMaxClusterBlocks = 8;  // the most that every GPU with clusters allows
// The same case: 84% for tiles of 32 vectors across, 62% for 16 and 49% for 8.
constexpr int kColumnSlots = 32;
constexpr int kFewestColumnSlots = 4;
// 64 channels_last channels: 73% with four lanes to a row, 28% with one.
constexpr int fewest_row_lanes(bool grouped_singles) { return grouped_singles ? 8 : 4; }

constexpr int column_groups(int vector_bytes) { return 16 / vector_bytes; }
constexpr int kShortRowGroups = 4;
constexpr int kLongestGroupedRowBytes = 256;

// The vectors that a thread holds between the sum and the scaling: 32 registers.
constexpr int normalize_items(int vector_bytes, NormalizePath path) {
  return path == NormalizePath::kStrided ? 8 : 128 / (vector_bytes < 4 ? 4 : vector_bytes);
}

constexpr int kGradientThreads = 128;
// The backward kernels wait on latency, so more warps beat more work for each. Forward plus
// backward of relu(x * gate + y): 316 us with these; 491 with twice the slabs in 4 blocks; 412
// with 8 blocks and one held input.
constexpr int kGradientMinBlocks = 5;
constexpr int kLinearGradientMinBlocks = 4;
constexpr int kNormalizeGradientMinBlocks = 6;
constexpr int normalize_gradient_slabs(int width) { return width == 1 ? 4 : 8 / width; }
// For the folds and the norm, which would spill registers with more.
constexpr int kFoldGradientMinBlocks = 4;
constexpr int gradient_slabs(int width) { return width == 1 ? 8 : 16 / width; }
// Longer stripes leave fewer partial sums, and shorter ones give more threads.
constexpr int gradient_threads(bool prefetches) { return prefetches ? 1 << 16 : 1 << 18; }
constexpr int kFewestStripeSteps = 16;
constexpr int kMostStripeSteps = 256;

}  // namespace ne::cuda::tuning
