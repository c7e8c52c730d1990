// The CPU kernels' tuning constants. They follow from cache sizes and rounding, not from a sweep.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ne::cpu::tuning {

// Elements in a tile. Its few buffers stay in the L1 cache.
constexpr int64_t kTile = 1024;
constexpr int64_t kLongTile = 8192;

constexpr int kTermsPerPass = 8;
constexpr int kRooms = 20;
constexpr int kPrefetchBytes = 2048;
constexpr size_t kFewestHugePageBytes = 4 << 20;

// Element reads below which another thread costs more than it gives; ATen's own grain size.
constexpr int64_t kGrain = 32768;

// A vector accumulator takes this many additions before it is emptied into a double.
constexpr int64_t kAdditionsPerBlock = 64;

// Fewer sums than this are shared among the threads in pieces of about kPiece elements.
constexpr int64_t kFewSums = 32;
constexpr int64_t kPiece = 32768;

// A backward pass is shared among the threads in at most this many parts.
constexpr int64_t kMostParts = 128;

// Shorter rows are summed side by side, as columns.
constexpr int64_t kShortestRow = 8;

}  // namespace ne::cpu::tuning
