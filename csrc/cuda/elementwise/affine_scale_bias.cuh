// Loads and applies the affine kernel's scales and biases, which have type P. They are the same in
// every slab unless they are splats. All terms share the offsets, so those are computed once.
#pragma once

#include "cuda/common/position.cuh"
#include "cuda/elementwise/affine_args.h"

namespace ne::cuda {

template <class F, int kSlabs, class P, Access kAccess>
class AffineScaleBias {
  static constexpr int kBytes = sizeof(P) * (kAccess == Access::kVector ? F::kWidth : 1);
  static constexpr int kLoads = kAccess == Access::kSplat    ? kSlabs
                                : kAccess == Access::kStep   ? 2
                                : kAccess == Access::kGather ? F::kWidth
                                                             : 1;

 public:
  struct Loaded {
    Packet<kBytes> scales[kLoads], biases[kLoads];
  };

  NE_INLINE AffineScaleBias(const Position<F, kSlabs>& position, const SourceArgs<F>& scale_bias)
      : left_in_row_(position.left_in_row()) {
    if constexpr (kAccess == Access::kGather) position.element_offsets(offsets_, scale_bias);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (kAccess != Access::kGather)
        offsets_[i] = position.offset(scale_bias) + i * scale_bias.slab_stride;
      if (kAccess == Access::kStep && i == 1) offsets_[i] = position.last_offset(scale_bias);
      // Elements past the output's end read offset 0 instead, so that no load needs a bounds check.
      const int slab = kAccess == Access::kSplat ? i : 0;
      const int k = kAccess == Access::kGather ? i
                    : kAccess == Access::kStep ? i * (F::kWidth - 1)
                                               : 0;
      if ((F::kUnaligned || slab > 0) && !position.has(position.live(), slab, k)) offsets_[i] = 0;
    }
  }

  NE_INLINE Loaded load(const AffineTermArgs<F>& term) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      load_packet<kBytes>(loaded.scales[i], term.scale + offsets_[i], term.scale != nullptr,
                          kOnes<P>);
      load_packet<kBytes>(loaded.biases[i], term.bias + offsets_[i], term.bias != nullptr,
                          kNegativeZeros<P>);
    }
    return loaded;
  }

  NE_INLINE float apply(float x, const Loaded& loaded, int slab, int k) const {
    return fmaf(x, value_at(loaded.scales, slab, k), value_at(loaded.biases, slab, k));
  }

 private:
  NE_INLINE float value_at(const Packet<kBytes> (&packets)[kLoads], int slab, int k) const {
    const auto single = [&](int i) { return first_of<P, float>(packets[i]); };
    if constexpr (kAccess == Access::kSplat) return single(slab);
    if constexpr (kAccess == Access::kStep)
      return k == 0 || k < left_in_row_ ? single(0) : single(1);
    if constexpr (kAccess == Access::kGather) return single(k);
    if constexpr (kAccess == Access::kVector) {
      float values[F::kWidth];
      unpack<P>(values, packets[0]);
      return values[k];
    }
  }

  const uint32_t left_in_row_;
  uint32_t offsets_[kLoads];
};

}  // namespace ne::cuda
