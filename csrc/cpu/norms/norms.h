// The CPU's kernels of the norms that take a mean and a variance.
//
// Batch and group norm (channel_kernel.cpp) go through the tensor twice in each direction, in tiles
// that fit the L1 cache. For (8,64,56,56), a tile is 16 pixels of all channels in channels_last,
// and half of one map in NCHW. A task is a run of tiles with the same cells. It reads their
// coefficients once, and leaves one partial sum for each cell. The tasks depend on the shape alone,
// so the result does not depend on the number of threads.
//
// Layer and RMS norm (row_kernel.cpp) read a row once, and finish it while it is in the cache.
//
// float64 is compiled for the baseline instruction set only, which keeps the build short.
#pragma once

#include "cpu/common/block_io.h"
#include "plan/channel_norm_plan.h"

namespace ne::cpu::CPU_CAPABILITY {

// Stands on one tile of a task at a time.
class ChannelTiles {
 public:
  explicit ChannelTiles(const ChannelNormPlan& plan) : plan_(plan) {
    const bool by_pixel = plan.channels_innermost;
    const int64_t inner = by_pixel ? plan.channels : plan.pixels,
                  outer = by_pixel ? plan.pixels : plan.channels;
    // A part of one map needs no buffers for its coefficients, so it can be longer.
    const int64_t longest = by_pixel ? tuning::kTile : tuning::kFewTermsTile;
    const int64_t columns =
        std::min(inner, round_up(ceil_div(inner, ceil_div(inner, longest)), 128));
    const int64_t rows = std::clamp<int64_t>(tuning::kTile / columns, 1, outer);
    most_channels_ = by_pixel ? columns : rows, most_pixels_ = by_pixel ? rows : columns;
    tiles_in_map_ = ceil_div(plan.pixels, most_pixels_);
    tiles_ = tiles_in_map_ * (plan.across_samples ? plan.samples : 1);
    bands_ = ceil_div(plan.channels, most_channels_);
    const int64_t cell_runs = bands_ * (plan.across_samples ? 1 : plan.samples);
    parts_ = std::clamp<int64_t>(tiles_ * full_size() / tuning::kPiece, 1,
                                 ceil_div(tuning::kMostParts, cell_runs));
    tasks_ = cell_runs * parts_;
  }

  int64_t tasks() const { return tasks_; }
  int64_t parts() const { return parts_; }
  int64_t grain() const { return ceil_div(tuning::kGrain * parts_, tiles_ * full_size()); }

  // Calls body() on each of the task's tiles, and finish(part) after the last.
  template <class Body, class Finish>
  void walk(int64_t task, Body&& body, Finish&& finish) {
    const int64_t part = task % parts_, own_sample = task / parts_ / bands_;
    first_channel_ = task / parts_ % bands_ * most_channels_;
    channels_ = std::min(most_channels_, plan_.channels - first_channel_);
    first_cell_ = own_sample * plan_.channels + first_channel_;
    for (int64_t tile = tiles_ * part / parts_; tile < tiles_ * (part + 1) / parts_; ++tile) {
      sample_ = own_sample + tile / tiles_in_map_;
      first_pixel_ = tile % tiles_in_map_ * most_pixels_;
      pixels_ = std::min(most_pixels_, plan_.pixels - first_pixel_);
      body();
    }
    finish(part);
  }

  int64_t first_cell() const { return first_cell_; }
  int64_t channels() const { return channels_; }
  int64_t pixels() const { return pixels_; }
  int64_t size() const { return channels_ * pixels_; }

  Block block(const MapOperand& map) const {
    const int64_t offset =
        sample_ * map.sample + first_channel_ * map.channel + first_pixel_ * map.pixel;
    Block block =
        block_at(map.data + offset * size_of(map.dtype), map.dtype, map.channel, map.pixel);
    block.next_tile = tiles_in_map_ > 1 ? most_pixels_ * map.pixel : map.sample;
    return block;
  }

  // One member of each cell's entry in a table, repeated over the tile's pixels.
  template <class Entry, class Real>
  Block cell_block(void* table, Real Entry::* member) const {
    Real& first = static_cast<Entry*>(table)[first_cell_].*member;
    return block_at(reinterpret_cast<char*>(&first), kDTypeOf<Real>, sizeof(Entry) / sizeof(Real),
                    0);
  }

  // The first element of each cell of x, side by side.
  Block first_elements() const {
    const MapOperand& x = plan_.x;
    const int64_t offset = first_cell_ / plan_.channels * x.sample + first_channel_ * x.channel;
    return {x.data + offset * size_of(x.dtype), x.dtype, channels_, x.channel};
  }

 private:
  int64_t full_size() const { return most_channels_ * most_pixels_; }

  Block block_at(char* data, DType dtype, int64_t channel_stride, int64_t pixel_stride) const {
    if (plan_.channels_innermost)
      return {data, dtype, channels_, channel_stride, pixels_, pixel_stride};
    return {data, dtype, pixels_, pixel_stride, channels_, channel_stride};
  }

  const ChannelNormPlan& plan_;
  int64_t most_channels_, most_pixels_, tiles_in_map_, tiles_, bands_, parts_, tasks_;
  int64_t sample_ = 0, first_cell_ = 0, first_channel_ = 0, channels_ = 0, first_pixel_ = 0,
          pixels_ = 0;
};

}  // namespace ne::cpu::CPU_CAPABILITY
