// The CPU kernels' tuning constants, each with the measurement that chose it. Those without one
// follow from cache sizes and rounding.
//
// Unless a comment says otherwise, its figures are from one run on 16 Xeon cores with AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ne::cpu::tuning {

// A tile is the part of a tensor that a thread works on at one time (see common/tiles.h). With this
// many elements, its few buffers stay in the L1 cache. Six batch norms take 292 us, and 590 us with
// tiles of 2048.
constexpr int64_t kTile = 1024;
// One or two terms need fewer buffers, and do less work to repay a tile's preparation, so their
// tiles are larger. The Lp norm of whole maps takes 50 us, and 53 us with tiles of 1024.
constexpr int64_t kFewTermsTile = 2048;
// Tiles that need no buffers are larger still. x + y takes 189 us, and 294 us with tiles of 32768,
// which the threads share less evenly.
constexpr int64_t kLongTile = 8192;
// The row kernel takes rows of up to this length. A batch norm on 14x14 maps takes 109 us with that
// kernel, and 230 us without it. A gate on 56x56 maps takes 43 us with it, and 48 us without.
constexpr int64_t kLongestKernelRow = 32768;
// Loops prefetch this far ahead, into the L2 cache. On two AMD Genoa cores, 45 cases average 1.80
// times the speed of eager PyTorch. They average 1.70 times with 2048 bytes, and 1.56 times with
// 2048 bytes into the L1 cache, although that is 2% faster on the Xeon.
constexpr int kPrefetchBytes = 4096;

// The generic kernel reads at most this many terms in one pass over a tile, so that the hardware's
// prefetcher can follow all of them. The row kernel takes no plan with more.
constexpr int kTermsPerPass = 8;
// A pass also ends when it runs short of scratch buffers (see common/term_reader.h).
constexpr int kScratchBuffers = 20;

// Outputs of at least this size ask for huge pages. It is NumPy's threshold, and anything that
// large holds at least one whole huge page.
constexpr size_t kFewestHugePageBytes = 4 << 20;

// For fewer element reads than this, another thread costs more than it saves. ATen uses the same
// grain size.
constexpr int64_t kGrain = 32768;

// To limit rounding errors, an Lp norm empties a vector of sums into doubles after this many
// additions.
constexpr int64_t kAdditionsPerBlock = 64;

// An Lp norm with fewer sums than this cuts each long sum into pieces of about kPiece elements, so
// that all threads have work.
constexpr int64_t kFewSums = 32;
constexpr int64_t kPiece = 32768;
// With at least this many sums for each thread, the threads take whole sums, since their shares
// then differ by a quarter at most.
constexpr int64_t kSumsPerThread = 4;

// A backward pass is shared among the threads in at most this many parts.
constexpr int64_t kMostParts = 128;

// A strip (see lp_norm/strips.h) has about this many elements, which fill a part of the L2 cache.
// It is at least 128 pixels wide, however.
constexpr int64_t kStripElements = 65536;
constexpr int64_t kMostStripChannels = 4096;
// A strip's rows are a whole map apart, which no hardware prefetcher follows, so the kernel
// prefetches this many rows ahead. The Lp norm of the SSD detector takes 250 us with the rows
// fetched into the L1 cache, and 323 us with them in the L2 cache.
constexpr int64_t kStripRowsAhead = 4;

// A norm of rows sums this many elements before it scales them. Together with their results, they
// fill half of the L1 cache.
constexpr int64_t kRowNormTile = 2048;

// The general Lp norm kernel puts many rows into one tile if they are no longer than this.
constexpr int64_t kLongestShortRow = 256;

// The general Lp norm kernel computes neighbouring sums side by side, as columns, if there are at
// least this many. Otherwise it computes one sum at a time.
constexpr int64_t kFewestColumns = 8;

}  // namespace ne::cpu::tuning
