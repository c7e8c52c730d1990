// The CUDA kernels' tuning constants. The figures compare the choices as shares of the memory
// ceiling, on an H200 in float16 with about 280 MB moved.
#pragma once

#include <algorithm>

#include "cuda/elementwise/elementwise.h"
#include "cuda/kernels.h"

namespace ne::cuda::tuning {

constexpr int kElementwiseThreads = 128;

// Launch bounds may ask for no more threads than a multiprocessor holds.
constexpr int resident_blocks(int threads, int wanted) {
#if __CUDA_ARCH__ == 750
  return std::min(wanted, 1024 / threads);
#else
  return std::min(wanted, 1536 / threads);
#endif
}

struct AffineSchedules {
  // hardswish(bn(x)) on 14x14 maps: 99.5%; 97% with one slab in 16 blocks, 98.5% with four in 8,
  // and 96% from the shelf. silu(bn(x)): 99.7%; 98% with 10 blocks.
  using LoneTerm = Schedule<1, 2, 1, 12>;
  // relu(bn(x) + y): 99%; 95% with three slabs or four. Loads that bypass L1 cost 6 points.
  using TwoTerms = Schedule<2, 2, 2, 8>;
  // A third slab shares a gather's index arithmetic. In bn(x) + y[27 of 38 channels] the sixth
  // block is worth 4 points; four slabs in four blocks, 2.
  using TwoUnalignedTerms = Schedule<2, 3, 2, 6>;
  // Three batch norms in channels_last: 99%. Groups of four, which spill registers, or a seventh
  // block cost up to 20 points with odd channel counts.
  using ManyTerms = Schedule<3, 2, round_up(kMaxTermsPerLaunch, 3), 6>;
};

// With more blocks than these the kernel spills registers.
template <class F>
struct GenericSchedules {
  // gelu(bn(x)): 93%; 89% with 7 blocks.
  using LoneTerm = Schedule<1, 4, 1, 8>;
  // mish(x) + y: 98%; 93% with two slabs or four, and 77% if each slab takes the switches anew.
  using TwoTerms = Schedule<2, 3, 2, F::kUnaligned ? 5 : 6>;
  // Six batch norms: 92%; 86% with four inputs in flight, and 83% with one, in registers.
  using ManyTerms = Schedule<3, 4, kMaxTermsPerLaunch, F::kUnaligned ? 4 : 5>;
};

// 32 bytes of each input in flight; a float64 sum reaches the ceiling.
template <class Real>
struct GenericSchedules<Format<Real, 1, false>> {
  static constexpr int kSlabs = 32 / sizeof(Real);
  using TwoTerms = Schedule<2, kSlabs, 2, 8>;
  using LoneTerm = TwoTerms;
  using ManyTerms = Schedule<1, kSlabs, kMaxTermsPerLaunch, 8>;
};

// Channels of (N,512,38,38): 84% for 256 threads in clusters, 82% for 512, 75% for 1024.
constexpr int kRegisterTileThreads = 256;
// For sums that a full cluster of smaller blocks cannot hold.
constexpr int kRegisterTileMaxThreads = 512;
constexpr int kMaxClusterBlocks = 8;  // the portable size
// The same case: 84% for tiles of 32 vectors across, 62% for 16 and 49% for 8.
constexpr int kColumnSlots = 32;
constexpr int kFewestColumnSlots = 4;
// 64 channels_last channels: 73% with four lanes to a row, 28% with one. 21 of float32: 61% with
// eight lanes, 43% with four.
constexpr int fewest_row_lanes(bool grouped_singles) { return grouped_singles ? 8 : 4; }
// Channels of (N,512,19,19) in float32: 79% with groups, 57% without. Single halves lose 5 points.
constexpr int column_groups(int vector_bytes) { return 16 / vector_bytes; }
// 64 channels_last channels: 91% with groups, 73% without.
constexpr int kShortRowGroups = 4;
constexpr int kLongestGroupedRowBytes = 256;
// Channels of (N,3,161,161): 32% with groups, 20% without.
constexpr int kLongestGroupedHalfSum = 32;

// The vectors that a thread holds between the sum and the scaling: 32 registers.
constexpr int register_tile_items(int vector_bytes, NormalizePath path) {
  return path == NormalizePath::kStrided ? 8 : 128 / (vector_bytes < 4 ? 4 : vector_bytes);
}

// The staged norm. 255 channels_last channels: 87%; 55% with 24 KB and 80% with 64. Windows of
// (N,21,75,75): 72%; 67% with 24 KB and 65% with 40.
constexpr int kSharedTileBytes = 32 << 10;
// 255 channels_last channels: 80% with 128 threads.
constexpr int kSharedTileThreads = 256;
// Elements for each thread. Channels of (N,2048,7,7): 73%; 55% with 32 and 62% with 128.
constexpr int kSharedTileItems = 64;
constexpr int kSharedTileMaxThreads = 768;
constexpr int kSharedTileMinBlocks =
    resident_blocks(kSharedTileMaxThreads, 2);  // leaves 40 registers

// Which kernel takes the channels of odd maps. Windows of 75x75 maps, staged and phased: 72% and
// 68% with 21 channels, 71% and 82% with 32; in float32, 90% and 74% with 8, 88% and 92% with 12.
constexpr int kFewestNchwPixelBytes = 48;
// Joined rows and staged: 34% and 75% for samples of 32x3x3, 84% and 87% for 32x5x5, 73% and 49%
// for 128x3x3, 92% and 78% for 64x5x5.
constexpr int kFewestJoinedSampleBytes = 2 << 10, kFewestJoinedChannels = 32;
// Joined rows and the usual kernel: 83% and 76% for 1024x14x14, 66% and 94% for 64x38x38.
constexpr int kMostJoinedPixels = 512;
// Phased windows and staged: 72% and 78% for 255x13x13, 75% and 66% for 255x19x19.
constexpr int kFewestWindowedRowBytes = 512;

// The phased norm. Joined rows, the mean of 68 shapes: 89%; 87% with 128 threads, 88% with 384,
// and 88% with 16 vectors in a thread.
constexpr int kNchwThreads = 256;
constexpr int kJoinedItems = 8;
// Vectors in a window's thread. With 8 and 12 of them, 85 channels give 72% and 77%, 512 give 72%
// and 67%, and 672 give 64% and 69%. In float32, 8 are up to 3 points ahead.
constexpr int window_items(int channels, int element_bytes) {
  return element_bytes == 2 && (channels <= 192 || channels > 512) ? 12 : 8;
}
// For channels that a cluster cannot hold otherwise.
constexpr int kNchwMaxThreads = 512, kNchwMaxItems = 16;
constexpr int kNchwMinBlocks = resident_blocks(kNchwMaxThreads, 3);  // leaves 40 registers
// Vectors across a window; means over maps of 19 to 161. With 16, 32 and 48 of them, 128 channels
// give 60%, 74% and 81%, and 512 give 60%, 72% and 67%. 2048 fit only 16.
constexpr int window_vectors(int channels) {
  return channels <= 256 ? 48 : channels <= 1024 ? 32 : 16;
}

// The backward kernels' figures are for forward plus backward.
constexpr int kGradientThreads = 128;
// The most blocks with which each kernel spills no registers.
constexpr int kLinearGradientMinBlocks = 4;
constexpr int kSumGradientMinBlocks = 5;
constexpr int kFoldGradientMinBlocks = 4;
constexpr int kNormalizeGradientMinBlocks = 6;
// relu(x * gate + y) in the kernel for any sum: 254 us; 309 with twice the slabs in 3 blocks. In
// the linear one: 228 us; 241 with half the slabs in 5 blocks.
constexpr int gradient_slabs(int width) { return width == 1 ? 8 : 16 / width; }
// Channels of (64,512,38,38) in float32: 373 us; 465 with its streams on the shelf.
constexpr int normalize_gradient_slabs(int width) { return width == 1 ? 4 : 8 / width; }
// Longer stripes leave fewer partial sums, and shorter ones give more threads, which a kernel that
// does not load ahead needs. Three learned coeffs: 210 us for 2^16 threads, 222 for 2^18.
constexpr int gradient_threads(bool loads_ahead) { return loads_ahead ? 1 << 16 : 1 << 18; }
constexpr int kFewestStripeSteps = 16;
constexpr int kMostStripeSteps = 256;

}  // namespace ne::cuda::tuning
