// The CPU kernels' tuning constants. Each comment's figures are from one run on 16 Xeon cores with
// AVX-512, unless it names another; the constants without one follow from cache sizes and rounding.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ne::cpu::tuning {

// Elements in a tile, whose few buffers stay in the L1 cache. Six batch norms: 292 us; 590 with
// 2048.
constexpr int64_t kTile = 1024;
// One or two terms have fewer buffers, and less work to set against a tile's preparation. The norm
// of whole maps: 50 us; 53 with 1024.
constexpr int64_t kFewTermsTile = 2048;
// For tiles that need no buffers. x + y: 189 us; 294 with 32768, which shares out less evenly.
constexpr int64_t kLongTile = 8192;
// For the row kernel. Batch norm on 14x14 maps: 109 us; 230 without. A gate on 56x56: 43 us; 48
// without.
constexpr int64_t kLongestKernelRow = 32768;
// Streams are prefetched into the L2 cache. On two AMD Genoa cores, 45 cases average 1.80 times
// eager; 1.70 at 2048, and 1.56 at 2048 into the L1 cache, which is 2% faster on the Xeon.
constexpr int kPrefetchBytes = 4096;

// Further terms wait for another pass, so that the hardware's prefetcher can follow all streams.
constexpr int kTermsPerPass = 8;
constexpr int kScratchBuffers = 20;  // buffers of a pass

// NumPy's threshold. Anything larger holds at least one whole huge page.
constexpr size_t kFewestHugePageBytes = 4 << 20;

// Element reads below which another thread costs more than it gives; ATen's own grain size.
constexpr int64_t kGrain = 32768;

// A vector accumulator takes this many additions before it is emptied into a double.
constexpr int64_t kAdditionsPerBlock = 64;

// Fewer sums than this are shared among the threads in pieces of about kPiece elements.
constexpr int64_t kFewSums = 32;
constexpr int64_t kPiece = 32768;
// From this many sums for each thread, sharing out whole sums is uneven by a quarter at most.
constexpr int64_t kSumsPerThread = 4;

// A backward pass is shared among the threads in at most this many parts.
constexpr int64_t kMostParts = 128;

// A strip of a norm has about this many elements, a part of the L2 cache, but at least 128 pixels.
constexpr int64_t kStripElements = 65536;
constexpr int64_t kMostStripChannels = 4096;
// No hardware prefetcher follows a step of a whole map. SSD's norm: 250 us; 323 if the rows go into
// the L2 cache instead of the L1.
constexpr int64_t kStripRowsAhead = 4;

// Elements that the row norm sums before it scales them: with the result, half of the L1 cache.
constexpr int64_t kRowNormTile = 2048;

// A norm takes many such rows to a tile.
constexpr int64_t kLongestShortRow = 256;

// Fewer columns than this are summed one at a time.
constexpr int64_t kFewestColumns = 8;

}  // namespace ne::cpu::tuning
