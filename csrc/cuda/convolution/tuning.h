// The convolution kernels' variants and constants. They rest on `python -m bench.models.layers`, on
// an H100.
#pragma once

#include <cstdint>

#include "cuda/common/launch.h"

namespace ne::cuda::tuning::convolution {

enum class Loader { kDirect, kResident, kGathering, kStaged };

// Nanoseconds for a warp's tile, apart from its loop, and for each step of that loop.
struct Costs {
  int tile, step;
};

struct DenseVariant {
  Loader loader;
  int tall, wide;                // A warp makes `tall` times 16 pixels of `wide` times 8 filters.
  int ahead;                     // the chunks, or the stages, that are under way at once
  int warps_down, warps_across;  // of a block; a direct block may have fewer
  int blocks;                    // that are to be resident on a multiprocessor
  Costs latency, work;           // for the warp itself, and for its multiprocessor

  constexpr int most_threads() const { return warps_down * warps_across * kWarp; }
};

// Of 30 variants, the others made the sweep's layers under 1% faster on average. The costs are
// fitted to the sweep. Fitted to six models alone, they chose within 5% of the best for seven
// others.
constexpr DenseVariant kDenseVariants[] = {
    {Loader::kDirect, 1, 1, 3, 16, 1, 1, {513, 526}, {19, 56}},
    {Loader::kDirect, 1, 2, 3, 16, 1, 1, {139, 577}, {51, 67}},
    {Loader::kDirect, 1, 4, 2, 12, 1, 1, {74, 589}, {69, 61}},
    {Loader::kDirect, 2, 4, 1, 16, 1, 1, {431, 485}, {92, 49}},
    {Loader::kResident, 2, 4, 1, 8, 1, 2, {60, 155}, {91, 51}},
    {Loader::kGathering, 2, 2, 1, 8, 1, 2, {16, 7}, {93, 42}},
    {Loader::kGathering, 1, 4, 1, 4, 1, 6, {385, 280}, {85, 24}},
    {Loader::kGathering, 2, 8, 1, 4, 1, 3, {1124, 328}, {188, 58}},
    {Loader::kStaged, 1, 4, 6, 2, 2, 3, {431, 172}, {96, 46}},
    {Loader::kStaged, 1, 4, 5, 4, 1, 3, {868, 135}, {76, 50}},
    {Loader::kStaged, 2, 4, 3, 2, 2, 4, {732, 277}, {103, 67}},
    {Loader::kStaged, 2, 8, 3, 2, 2, 3, {985, 489}, {240, 80}},
    {Loader::kStaged, 4, 8, 3, 2, 2, 2, {679, 389}, {488, 173}},
};
// A prologue makes a step so much longer.
constexpr double kPrologueLatency = 1.12, kPrologueWork = 1.5;
// A cluster's exchange takes so many nanoseconds, and as many again for each block. To hand over
// its sums is this share of a tile's work. Clusters of four leave this share of the multiprocessors
// idle.
constexpr double kExchangeLatency = 120, kHandOverWork = 0.86, kIdleBesideClusters = 0.09;

constexpr int kFewestDirectWarps = 4;  // Unless a block has only one tile.
constexpr int kSharedBytesOfAMultiprocessor = 200 << 10;

// A thread of a depthwise convolution makes one row of a narrow or a wide strip, or walks down one.
// The last two forms are those of depthwise_gradient_kernels.cuh.
enum DepthwiseForm { kNarrow, kWide, kWalking, kPhases, kTapSums };

struct DepthwiseVariant {
  int channels, columns;  // of a thread's strip
  int threads, blocks;    // at most in a block, and resident on a multiprocessor
};

constexpr DepthwiseVariant depthwise_variant(int size, int stride, int form) {
  const int channels = size == 3 ? 4 : 2;
  if (form == kPhases) return {channels, 2, 128, 4};
  if (form == kWalking || form == kTapSums)
    return {channels, stride == 1 || size == 5 ? 4 : 2, 128, size == 7 ? 2 : 3};
  return {form == kWide ? channels : 2, form == kWide && stride == 1 ? 4 : 2, 256, 2};
}

// With a stride of 2, a 3x3 window gains nothing by walking, and larger ones have no wide strips.
constexpr bool has_depthwise_form(int size, int stride, int form) {
  return stride == 1 || form != (size == 3 ? kWalking : kWide);
}

// Up to so many results for each multiprocessor, narrow strips are the fastest.
constexpr int64_t kMostNarrowResults = 2048;
// From so many on, walking is. 3x3 windows in float32 are bound by the memory either way.
constexpr int64_t fewest_walking_results(int size, int stride) {
  return size == 3 ? 34000 : size == 5 && stride == 1 ? 12000 : 7500;
}
// Without this prefetch, a 3x3 walk over a large map takes up to 10% longer.
constexpr int kStepsAhead = 3;
// The steps that a walk for a gradient is worth beside its rows, for finding its place.
constexpr int kStepsToStart = 2;

constexpr int kSqueezeThreads = 512, kSqueezeLoads = 5, kPartsOfASqueezingThread = 12;
constexpr int kMostSqueezeBlocks = 256;  // Beyond these, a warp takes several filters.

}  // namespace ne::cuda::tuning::convolution
