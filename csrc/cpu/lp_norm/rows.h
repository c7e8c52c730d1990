// The Lp norm over the channels of channels_last, where a row is the channels of one pixel. A
// thread sums a tile of rows without copying them, and scales them while they are in the L1 cache.
#pragma once

#include "cpu/common/parallel.h"
#include "cpu/common/tiles.h"
#include "cpu/lp_norm/lp_norm.h"
#include "math/lp_norm.h"

namespace ne::cpu::CPU_CAPABILITY {

// A row's last chunk overlaps its neighbour, so masks keep the overlap from being summed twice.
template <class T>
class LpNormRows {
  using V = Vec<float>;
  static constexpr int64_t kStep = kChunk<float>;

 public:
  explicit LpNormRows(const LpNormPlan& plan)
      : weights_(weights_of(plan)), last_(plan.summed.sizes[0] - kStep) {
    const V overlap(round_up(last_, kStep) - last_);
    is_new_low_ = V::arange(0, 1) >= overlap, is_new_high_ = V::arange(V::size(), 1) >= overlap;
  }

  template <class Add>
  NE_INLINE float sum(const T* x, Add add) const {
    V low(0), high(0);
    for (int64_t i = 0; i < last_; i += kStep) {
      low = add(low, load_vector<float>(x + i));
      high = add(high, load_vector<float>(x + i + V::size()));
    }
    low = add(low, load_vector<float>(x + last_) & is_new_low_);
    high = add(high, load_vector<float>(x + last_ + V::size()) & is_new_high_);
    return at::vec::vec_reduce_all<float>(std::plus<V>(), low + high);
  }

  NE_INLINE void scale(const T* x, T* out, V factor) const {
    const float* const weights = weights_.data();
    const int64_t last = last_;
    const auto scaled = [&](int64_t i) {
      return load_vector<float>(x + i) * factor * V::loadu(weights + i);
    };
    // The last chunk is read first, since the target may be the input.
    const V low = scaled(last), high = scaled(last + V::size());
    for (int64_t i = 0; i < last; i += kStep)
      store_chunk(out + i, scaled(i), scaled(i + V::size()));
    store_chunk(out + last, low, high);
  }

 private:
  const std::vector<float> weights_;
  const int64_t last_;
  V is_new_low_, is_new_high_;
};

inline bool suits_lp_norm_rows(const LpNormPlan& plan) {
  const Geometry& summed = plan.summed;
  return summed.rank == 1 && summed.sizes[0] >= kChunk<float> &&
         summed.sizes[0] <= tuning::kAdditionsPerBlock * kChunk<float> &&
         summed.operands[LpNormPlan::kX].strides[0] == 1 &&
         summed.operands[LpNormPlan::kOut].strides[0] == 1;
}

template <class T>
void normalize_rows(const LpNormPlan& plan) {
  const LpNormRows<T> norm(plan);
  const int64_t length = plan.summed.sizes[0];
  const Tiles tiles(plan.kept, ceil_div(tuning::kRowNormTile, length), /*several_rows=*/false);
  const int64_t grain = ceil_div(tuning::kGrain, 2 * tiles.full_size() * length);
  parallel_for(0, tiles.count(), grain, [&](int64_t first, int64_t end) {
    // All rows of a tile take each step together, so that the processor can overlap their roots and
    // divisions.
    float factors[tuning::kRowNormTile / kChunk<float>];
    Tiles tile = tiles;
    tile.seek(first);
    for (int64_t i = first; i < end; ++i, tile.next()) {
      const Block x = tile.block(LpNormPlan::kX), out = tile.block(LpNormPlan::kOut);
      const auto row = [](const Block& starts, int64_t r) {
        return reinterpret_cast<T*>(starts.data) + r * starts.column_stride;
      };
      visit_power_sum<Vec<float>>(float(plan.p), [&](auto add) {
        for (int64_t r = 0; r < x.columns; ++r) factors[r] = norm.sum(row(x, r), add);
      });
      for (int64_t r = 0; r < x.columns; ++r)
        factors[r] = inverse_norm<float>(factors[r], plan.p, plan.eps, plan.eps_form);
      for (int64_t r = 0; r < x.columns; ++r) norm.scale(row(x, r), row(out, r), factors[r]);
    }
  });
}

}  // namespace ne::cpu::CPU_CAPABILITY
