// The generic kernel reads a term's scale and bias while its input is still loading, and applies
// them once the input has arrived.
#pragma once

#include <algorithm>

#include "cuda/common/cursor.cuh"
#include "cuda/common/scalar_lanes.cuh"

namespace ne::cuda {

template <class F, int kSlabs>
class GenericScaleBias {
 public:
  using Real = typename F::Real;
  using OwnCursor = Cursor<F, kSlabs>;

  NE_INLINE GenericScaleBias(const OwnCursor& cursor, const TermArgs<F>& term, uint32_t mask)
      : cursor_(cursor), term_(term), mask_(mask) {
    if (term.pattern != ScaleBiasPattern::kNone && !F::kScalar) read();
  }

  NE_INLINE void apply(Real (&values)[kSlabs][F::kWidth]) {
    if (term_.pattern == ScaleBiasPattern::kNone) return;
    const auto with = [&](auto index_of) {
      each_element<kSlabs, F::kWidth>(
          [&](int s, int k) { values[s][k] = affine(values[s][k], index_of(s, k)); });
    };
    // The scalar format has too many slabs to hold their scales and biases any earlier.
    if constexpr (F::kScalar) read_by_slab();
    if (!F::kScalar && term_.pattern == ScaleBiasPattern::kByLane)
      return with([](int, int k) { return k; });
    if (F::kScalar || term_.pattern == ScaleBiasPattern::kBySlab)
      return with([](int s, int) { return s; });
    if (F::kUnaligned && term_.pattern == ScaleBiasPattern::kByStep) {
      const uint32_t left = cursor_.left_in_row();
      return each_element<kSlabs, F::kWidth>([&](int s, int k) {
        Real& value = values[s][k];
        value = k < left ? affine(value, s) : affine(value, kSlabs + s);
      });
    }
    with([&](int slab, int k) {
      if (slab > 0 && k == 0) {
        if (term_.scale.slab_stride != 0) read_by_lane(scale_, term_.scale, slab);
        if (term_.bias.slab_stride != 0) read_by_lane(bias_, term_.bias, slab);
      }
      return k;
    });
  }

 private:
  using Source = SourceArgs<F>;
  // All patterns share these registers. They hold a value per lane, one per slab, or for kByStep
  // two per slab: one for this row and one for the next.
  static constexpr int kStorage = std::max(F::kWidth, (F::kUnaligned ? 2 : 1) * kSlabs);

  NE_INLINE void read() {
    if (term_.pattern == ScaleBiasPattern::kByLane || term_.pattern == ScaleBiasPattern::kAnyhow) {
      return read_by_lane(scale_, term_.scale, 0), read_by_lane(bias_, term_.bias, 0);
    }
    read_by_slab();
    if constexpr (F::kUnaligned) {
      if (term_.pattern != ScaleBiasPattern::kByStep) return;
      read_both<kSlabs>(
          [&](auto& to, const Source& source) { cursor_.read_last_value(to, source, mask_); });
    }
  }

  NE_INLINE Real affine(Real x, int index) const {
    return Lanes<Real>::fma(x, scale_[index], bias_[index]);
  }

  template <int kFirst, class Read>
  NE_INLINE void read_both(Read&& read) {
    Real scale[kSlabs][1], bias[kSlabs][1];
    read(scale, term_.scale), read(bias, term_.bias);
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      scale_[kFirst + i] = scale[i][0], bias_[kFirst + i] = bias[i][0];
    }
  }

  NE_INLINE void read_by_slab() {
    read_both<0>(
        [&](auto& to, const Source& source) { cursor_.read_one_value(to, source, mask_); });
  }

  NE_INLINE void read_by_lane(Real (&to)[kStorage], const Source& source, int slab) const {
    typename OwnCursor::Vector values[1];
    cursor_.read(values, source, mask_, slab);
#pragma unroll
    for (int k = 0; k < F::kWidth; ++k) to[k] = values[0][k];
  }

  const OwnCursor& cursor_;
  const TermArgs<F>& term_;
  const uint32_t mask_;
  Real scale_[kStorage] = {}, bias_[kStorage] = {};
};

}  // namespace ne::cuda
