// The CUDA kernels' tuning constants, each with the measurement that chose it.
//
// A percentage is a share of the memory ceiling, which is the speed of a plain copy. Unless a
// comment says otherwise, it was measured on an H200, in float16, with about 280 MB moved.
#pragma once

#include <algorithm>

#include "cuda/common/launch.h"
#include "cuda/common/operand_args.h"

namespace ne::cuda::tuning {

// Launch bounds may not ask for more threads than a multiprocessor of this architecture holds.
constexpr int resident_blocks(int threads, int wanted) {
#if __CUDA_ARCH__ == 750
  return std::min(wanted, 1024 / threads);
#else
  return std::min(wanted, 1536 / threads);
#endif
}

// ---- The elementwise kernels ----

constexpr int kElementwiseThreads = 128;

// A schedule says how much work a thread has under way at once.
template <int InFlight, int Slabs, int Capacity, int MinBlocks>
struct Schedule {
  static constexpr int kInFlight = InFlight;  // terms whose inputs are being loaded together
  static constexpr int kSlabs = Slabs;        // vectors that a thread takes from each input
  static constexpr int kCapacity = Capacity;  // the most terms that a plan may have
  // The blocks that are to be resident on a multiprocessor. More blocks leave fewer registers.
  static constexpr int kMinBlocks = MinBlocks;
};

namespace affine {

// hardswish(bn(x)) on 14x14 maps reaches 99.5%. One slab with 16 resident blocks reaches 97%, four
// slabs with 8 blocks 98.5%, and the generic kernel 96%. silu(bn(x)) reaches 99.7%, and 98% with 10
// blocks.
using LoneTerm = Schedule<1, 2, 1, 12>;
// relu(bn(x) + y) reaches 99%, and 95% with three or four slabs. Loads that bypass the L1 cache
// reach 93%. ManyTerms would take up to 8% longer for two terms.
using TwoTerms = Schedule<2, 2, 2, 8>;
// A third slab shares the index arithmetic of a gather. For bn(x) + y, where y has 27 of 38
// channels, five resident blocks are 4 percentage points slower than six, and four slabs with four
// blocks are 2 points slower.
using TwoUnalignedTerms = Schedule<2, 3, 2, 6>;
// Three batch norms in channels_last reach 99%. With odd channel counts, a fourth input in flight
// (which spills registers) or a seventh block loses up to 20 percentage points. In float32, this
// schedule is within 1% of TwoTerms, but gates and costly activations would take up to 10% longer
// than with LoneTerm.
using ManyTerms = Schedule<3, 2, round_up(kMaxTermsPerLaunch, 3), 6>;

}  // namespace affine

// With more resident blocks than these, the generic kernel spills registers.
namespace generic {

// A gate on 14x14 maps in NCHW would take 1.5 times as long with TwoTerms.
using LoneTerm = Schedule<1, 4, 1, 8>;
// ManyTerms would take up to 22% longer for two terms of float32 that are misaligned or in
// different layouts.
using TwoTerms = Schedule<2, 3, 2, 5>;
// Six batch norms reach 92%. Four inputs in flight reach 86%, and one, held in registers, 83%.
using ManyTerms = Schedule<3, 4, kMaxTermsPerLaunch, 4>;
// The aligned format needs fewer registers. It is within 2% of a schedule for two terms.
using ManyAlignedTerms = Schedule<3, 4, kMaxTermsPerLaunch, 5>;
// Without vectors, a thread keeps 32 bytes of an input in flight.
template <class Real>
using Scalars = Schedule<1, 32 / sizeof(Real), kMaxTermsPerLaunch, 8>;

}  // namespace generic

// Between two convolutions at batch 1, a kernel with vectors of 4 takes 1.4 to 1.7 us, and with
// vectors of 8 up to 0.2 us more. Blocks of 128 threads are slower from a million elements on.
constexpr int kDirectThreads = 256;
// The direct kernel's limits, in elements. At batch 64, MobileNetV3 and EfficientNet take up to 1%
// longer with half or with four times as many. Single elements are for a few odd channels.
constexpr int64_t kMostDirectElements = 1 << 21, kMostDirectScalars = 1 << 17;
// This limit is for each launch. A sum with an upsampled map of 1.6 million elements is as fast in
// the scalar format as in four launches, and one of 6.6 million takes twice as long.
constexpr int64_t kFewestUnrolledElements = 1 << 19;
constexpr int kMostUnrolledLaunches = 16;

// ---- The Lp norm's register tile kernel ----

// Over the channels of (N,512,38,38), clusters of blocks with 256 threads reach 84%. Blocks of 512
// reach 82%, and blocks of 1024 reach 75%.
constexpr int kRegisterTileThreads = 256;
// Larger blocks take the sums that a full cluster of the usual ones cannot hold.
constexpr int kRegisterTileMaxThreads = 512;
// On the same shape, a tile that is 32 vectors wide reaches 84%, 16 wide 62%, and 8 wide 49%.
constexpr int kColumnSlots = 32;
constexpr int kFewestColumnSlots = 4;
// With 64 channels in channels_last, four threads to a row reach 73%, and one thread 28%.
constexpr int kFewestRowLanes = 4;
// Where vectors are narrow, a thread takes several columns of them, 16 bytes in all.
constexpr int column_groups(int vector_bytes) { return 16 / vector_bytes; }
// With 64 channels in channels_last, a thread that takes four rows reaches 91%, and one row 73%.
constexpr int kShortRowGroups = 4;
constexpr int kLongestGroupedRowBytes = 256;

// A thread holds this many vectors between the sum and the scaling, which take 32 registers.
constexpr int register_tile_items(int vector_bytes, bool is_strided) {
  return is_strided ? 8 : 128 / (vector_bytes < 4 ? 4 : vector_bytes);
}

// ---- The Lp norm's shared tile kernel ----

// With 255 channels in channels_last, tiles of 24, 32 and 64 KB reach 55%, 87% and 80%. On
// (N,21,75,75), tiles of 24, 32 and 40 KB reach 67%, 72% and 65%.
constexpr int kSharedTileBytes = 32 << 10;
// With 255 channels in channels_last, 256 threads reach 87%, and 128 reach 80%.
constexpr int kSharedTileThreads = 256;
// On (N,2048,7,7), threads with 32, 64 and 128 elements each reach 55%, 73% and 62%.
constexpr int kSharedTileItems = 64;
constexpr int kSharedTileMaxThreads = 768;
// Two of the largest blocks leave each thread 40 registers.
constexpr int kSharedTileMinBlocks = resident_blocks(kSharedTileMaxThreads, 2);

// ---- The Lp norm's unaligned NCHW kernel ----

// As a mean over 68 shapes with joined rows, blocks of 128, 256 and 384 threads reach 87%, 89% and
// 88%.
constexpr int kNchwThreads = 256;
// On the same shapes, 8 vectors in a thread reach 89%, and 16 reach 88%.
constexpr int kJoinedItems = 8;
// The vectors that a thread holds of a window. In float32, 8 are up to 3 percentage points ahead.
//
//   channels     85   512   672
//   8 vectors   72%   72%   64%
//   12 vectors  77%   67%   69%
constexpr int window_items(int channels, int element_bytes) {
  return element_bytes == 2 && (channels <= 192 || channels > 512) ? 12 : 8;
}
// Blocks and threads grow up to these limits if a cluster cannot hold the channels otherwise.
constexpr int kNchwMaxThreads = 512, kNchwMaxItems = 16;
// Three of the largest blocks leave each thread 40 registers.
constexpr int kNchwMinBlocks = resident_blocks(kNchwMaxThreads, 3);
// The width of a window, in vectors. The figures are means over maps from 19x19 to 161x161. With
// 2048 channels, only 16 vectors fit.
//
//   vectors        16    32    48
//   128 channels  60%   74%   81%
//   512 channels  60%   72%   67%
constexpr int window_vectors(int channels) {
  return channels <= 256 ? 48 : channels <= 1024 ? 32 : 16;
}

// ---- Which Lp norm kernel takes the channels of NCHW maps of odd size ----

// Few channels go to the shared tile, and many to the unaligned NCHW kernel. On 75x75 maps:
//
//   channels        21    32   8 (float32)  12 (float32)
//   shared tile     72%   71%  90%          88%
//   unaligned NCHW  68%   82%  74%          92%
constexpr int kFewestNchwPixelBytes = 48;
// Tiny samples go to the shared tile rather than into joined rows.
//
//   sample       32x3x3  32x5x5  128x3x3  64x5x5
//   shared tile  75%     87%     49%      78%
//   joined rows  34%     84%     73%      92%
constexpr int kFewestJoinedSampleBytes = 2 << 10, kFewestJoinedChannels = 32;
// On 1024x14x14, joined rows reach 83% and the register tile 76%. On 64x38x38 they reach 66% and
// 94%.
constexpr int kMostJoinedPixels = 512;
// On 255x13x13, windows reach 72% and the shared tile 78%. On 255x19x19 they reach 75% and 66%.
constexpr int kFewestWindowedRowBytes = 512;

// ---- The backward kernels. Their times are for the forward and the backward pass together. ----

constexpr int kGradientThreads = 128;
// These are the most resident blocks with which each kernel spills no registers.
constexpr int kLinearGradientMinBlocks = 4;
constexpr int kSumGradientMinBlocks = 5;
constexpr int kFoldGradientMinBlocks = 4;
constexpr int kLpNormGradientMinBlocks = 6;
// The vectors that a thread takes in one step. relu(x * gate + y) takes 254 us in the sum kernel,
// and 309 us with twice the vectors in three blocks. In the linear kernel it takes 228 us, and 241
// us with half the vectors in five blocks.
constexpr int gradient_slabs(int width) { return width == 1 ? 8 : 16 / width; }
// The Lp norm over the channels of (64,512,38,38) in float32 takes 373 us with its inputs in
// registers, and 465 us with them in shared memory.
constexpr int lp_norm_gradient_slabs(int width) { return width == 1 ? 4 : 8 / width; }
// The number of threads to aim for. Fewer threads leave fewer partial sums, but a kernel that does
// not load ahead needs more of them to hide the memory's latency. A sum with three learned
// coefficients takes 210 us with 2^16 threads, and 222 us with 2^18.
constexpr int gradient_threads(bool loads_ahead) { return loads_ahead ? 1 << 16 : 1 << 18; }
constexpr int kFewestStripeSteps = 16;
constexpr int kMostStripeSteps = 256;
// Up to this size, latency counts for more than the number of partial sums.
constexpr int64_t kMostElementsOfShortStripes = 1 << 18;

// ---- Batch and group norm. The figures are for the norms' workload, in bfloat16. ----

constexpr int kColumnThreads = 256;
// These are the most resident blocks with which the kernels spill no registers.
constexpr int column_blocks(bool is_backward) { return is_backward ? 2 : 3; }
// The rows of one step, when taking the moments and in the other passes, which need more registers.
constexpr int moments_rows(int width) { return width == 1 ? 8 : 4; }
constexpr int column_rows(int width) { return width == 8 ? 2 : 4; }
// Copies that run only two steps ahead take up to 4% longer.
constexpr int kMostStepsAhead = 3;
// A block's width in vectors. With 16, 320 channels take 14% longer, and with 64, 512 channels of
// 7x7 maps take 9% longer.
constexpr int kColumnVectors = 32;
// A thread's rows. Fewer leave more partial sums: with at most 32, the two passes take up to 7%
// longer. More leave fewer blocks: with at most 512, the forward pass takes up to 11% longer.
constexpr int kFewestRows = 8, kMostRows = 128;
// The threads and the rows down one map. On 56x56 maps, 16 rows take 8% longer than 32.
constexpr int kFewestMapThreads = 8, kFewestMapRows = 32;
// When the samples are the rows, every pixel leaves a partial sum. That pays only for many samples,
// of maps that are small or no whole vectors.
constexpr int kFewestSampleRows = 8, kFewestPixelsByMap = 512, kMostPixelsPerSample = 64;
// How full the waves of blocks must be. Without this limit, 512x512 maps in NCHW take 12% longer.
constexpr int kWavePercent = 85;
constexpr int kGroupThreads = 256;
// On an H100, training steps take up to 1% longer with 2.
constexpr int kSumsOfAGroupThread = 8;

// ---- Batch norm's pixel kernels ----

// On an H100, the training steps of ResNet-50, EfficientNet-B0 and cs3darknet_m take the GPU 2 to
// 6% longer without them at batch 128, and 6 to 13% at batch 32. Half or twice as many vectors or
// fewest rows change them by about 1%.
constexpr int kPixelThreads = 256, kPixelVectors = 16;
constexpr int kFewestPixelRows = 4, kMostPixelRows = 256;  // of a thread
constexpr int pixel_blocks(bool is_backward) { return is_backward ? 2 : 3; }
// The rows of each input that a thread has under way.
constexpr int pixel_rows(int inputs) { return inputs == 1 ? 6 : inputs == 2 ? 4 : 2; }

// ---- Layer and RMS norm ----

// Forward blocks of 256 threads take 9% longer on rows of 96.
constexpr int kRowThreads = 128;
// These bounds leave 168 registers in the backward pass and 56 in the forward pass, with which
// neither spills.
constexpr int kRowMaxThreads = 384, kRowMinBlocks = resident_blocks(kRowMaxThreads, 3);
// The vectors that a thread holds. Three divide the usual widths from 96 to 3072 evenly.
constexpr int row_items(int width) { return width == 8 ? 3 : width == 4 ? 4 : 8; }

// ---- The norms' direct kernels ----

constexpr int kDirectNormThreads = 256;
constexpr int kDirectGroupItems = 2, kMostDirectGroupWarps = 64;
// The resident blocks; 0 leaves them to the compiler. With vectors of 8, it would spill registers
// to reach 4.
constexpr int direct_group_blocks(int width) { return width == 8 ? 3 : 0; }
// The most threads of a launch. With twice as many, ViT-S at batch 64 takes 2% longer, and
// ResNet-50 with group norms 4%.
constexpr int64_t kMostDirectNormThreads = 1 << 19;

// ---- The mean of whole maps ----

namespace map_mean {

constexpr int kThreads = 256, kLoads = 4;  // A thread has this many loads in flight in each step.
// A strip's vectors. Maps of few pixels take wide ones, which leave each thread several rows.
constexpr uint32_t kUsualStrip = 8, kWidestStrip = 32, kFewPixels = 64;
constexpr int kLargestCluster = 8, kBlocksEach = 4;
// Maps of this size come from the L2 cache, which serves strips of one sector well.
constexpr int64_t kCachedBytes = 4 << 20;
// Beyond these, PyTorch's reduction is faster, or a thread's running sum would lose digits.
constexpr int kMostStepsOfFewBlocks = 16, kMostSteps = 256;

}  // namespace map_mean

// ---- Turning maps. No other sizes were tried. ----

namespace transpose {

constexpr int kThreads = 256, kSide = 64;

}  // namespace transpose

// ---- Deriving from the weights ----

namespace derivation {

constexpr int kThreads = 256, kLoads = 4;  // A thread of a fold has this many loads in flight.
constexpr int kTapLoads = 9;  // and this many where it turns a row, which suits a 3x3 window
// The weights that a block folds, which hide the time of its steps. On an H100, ResNet-50's 47 MB
// in float16 take 44 us this way, and EfficientNet-B0's vectors 5 us. No other sizes were tried.
constexpr int kFoldedBytes = 32 << 10, kMostRowsOfAWarp = 8;

}  // namespace derivation

}  // namespace ne::cuda::tuning
