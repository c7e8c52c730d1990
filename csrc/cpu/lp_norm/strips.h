// The Lp norm over the channels of NCHW. A strip is a range of neighbouring pixels in all the
// channels, with one row for each channel. It is narrow enough to stay in the L2 cache between
// being summed and being scaled.
#pragma once

#include "cpu/common/map.h"
#include "cpu/common/parallel.h"
#include "cpu/common/tiles.h"
#include "cpu/lp_norm/lp_norm.h"
#include "math/lp_norm.h"
#include "plan/lp_norm_plan.h"

namespace ne::cpu::CPU_CAPABILITY {

// A strip's last chunk overlaps its neighbour in the tensor, but has sums of its own.
template <class T>
class Strip {
 public:
  Strip(const LpNormPlan& plan, int64_t width)
      : plan_(plan), last_(width - kStep), padded_width_(round_up(width, kStep)) {}

  template <class Add>
  void find_factors(const T* x, Add add) {
    const int64_t channels = plan_.summed.sizes[0], step = stride_of(LpNormPlan::kX);
    double totals[tuning::kTile + kStep];
    std::fill_n(totals, padded_width_, 0.0);
    for (int64_t c = 0; c < channels;) {
      std::fill_n(factors_, padded_width_, 0.0f);
      for (const int64_t end = std::min(c + tuning::kAdditionsPerBlock, channels); c < end; ++c) {
        for (int64_t i = 0; i < padded_width_; i += kStep) {
          const T* const from = x + c * step + std::min(i, last_);
          prefetch_below(from, step);
          store_chunk(
              factors_ + i, add(V::loadu(factors_ + i), load_vector<float>(from)),
              add(V::loadu(factors_ + i + V::size()), load_vector<float>(from + V::size())));
        }
      }
      for (int64_t i = 0; i < padded_width_; ++i) totals[i] += factors_[i];
    }
    for (int64_t i = 0; i < padded_width_; ++i) {
      factors_[i] = inverse_norm<float>(totals[i], plan_.p, plan_.eps, plan_.eps_form);
    }
  }

  void scale(const T* x, T* out, const float* weights) const {
    const int64_t x_step = stride_of(LpNormPlan::kX), out_step = stride_of(LpNormPlan::kOut);
    const int64_t channels = plan_.summed.sizes[0], last = last_,
                  last_factor = padded_width_ - kStep;
    for (int64_t c = 0; c < channels; ++c, x += x_step, out += out_step) {
      const V weight(weights[c]);
      const auto scaled = [&](int64_t i, int64_t factor) {
        return load_vector<float>(x + i) * V::loadu(factors_ + factor) * weight;
      };
      // The last chunk is read first, since the target may be the input.
      const V low = scaled(last, last_factor),
              high = scaled(last + V::size(), last_factor + V::size());
      for (int64_t i = 0; i < last; i += kStep) {
        prefetch_below(out + i, out_step);
        store_chunk(out + i, scaled(i, i), scaled(i + V::size(), i + V::size()));
      }
      prefetch_below(out + last, out_step);
      store_chunk(out + last, low, high);
    }
  }

 private:
  using V = Vec<float>;
  static constexpr int64_t kStep = kChunk<float>;

  // Prefetches the same chunk of a later channel. It aims at the chunk's end, since a strip need
  // not start on a cache line.
  static NE_INLINE void prefetch_below(const T* chunk, int64_t step) {
    constexpr int64_t kInFirstLine = std::min<int64_t>(kStep, kCacheLine / sizeof(T));
    prefetch<Cache::kL1>(chunk + tuning::kStripRowsAhead * step + kInFirstLine - 1, kStep);
  }

  int64_t stride_of(int operand) const { return plan_.summed.operands[operand].strides[0]; }

  const LpNormPlan& plan_;
  const int64_t last_, padded_width_;
  alignas(64) float factors_[tuning::kTile + kStep];
};

inline bool suits_strips(const LpNormPlan& plan) {
  const Geometry& kept = plan.kept;
  return !plan.sums_rows() && plan.summed.rank == 1 &&
         plan.summed.sizes[0] <= tuning::kMostStripChannels && kept.sizes[0] >= kChunk<float> &&
         kept.operands[LpNormPlan::kX].strides[0] == 1 &&
         kept.operands[LpNormPlan::kOut].strides[0] == 1;
}

template <class T>
void normalize_strips(const LpNormPlan& plan) {
  const int64_t channels = plan.summed.sizes[0], pixels = plan.kept.sizes[0];
  const std::vector<float> weights = weights_of(plan);
  // A map's last strip also takes the leftover pixels, which are too few for a chunk.
  Geometry whole_chunks = plan.kept;
  whole_chunks.sizes[0] -= pixels % kChunk<float>;
  const int64_t width = std::min(round_up(tuning::kStripElements / channels, 128), tuning::kTile);
  const Tiles tiles(whole_chunks, width, /*several_rows=*/false);
  const int64_t grain = ceil_div(tuning::kGrain, 2 * tiles.full_size() * channels);
  parallel_for(0, tiles.count(), grain, [&](int64_t first, int64_t end) {
    Tiles tile = tiles;
    tile.seek(first);
    for (int64_t i = first; i < end; ++i, tile.next()) {
      const int64_t left = pixels - tile.start(0);
      Strip<T> strip(plan, left < tile.columns() + kChunk<float> ? left : tile.columns());
      const auto* const x = reinterpret_cast<const T*>(tile.block(LpNormPlan::kX).data);
      visit_power_sum<Vec<float>>(float(plan.p), [&](auto add) { strip.find_factors(x, add); });
      strip.scale(x, reinterpret_cast<T*>(tile.block(LpNormPlan::kOut).data), weights.data());
    }
  });
}

}  // namespace ne::cpu::CPU_CAPABILITY
