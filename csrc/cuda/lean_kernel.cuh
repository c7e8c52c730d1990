// The lean kernel. It switches once on the types and on how the factors are read, and from there
// to the activation runs straight through: a GPU pays for a taken branch as for many additions.
#pragma once

#include "cuda/elementwise_cursor.cuh"
#include "cuda/lean_args.h"
#include "cuda/scalar_lanes.cuh"
#include "cuda/tuning.h"

namespace ne::cuda {

// Reads scales and biases of type P. Except for splats, they are the same in every slab.
template <class F, int kSlabs, class P, Access kAccess>
class LeanFactors {
 public:
  using Tile = float[kSlabs][F::kWidth];

  NE_INLINE LeanFactors(const Cursor<F, kSlabs>& cursor, const SourceArgs<F>& factors)
      : live_(cursor.live()), left_in_row_(cursor.left_in_row()) {
    if constexpr (kAccess == Access::kGather) {
      cursor.element_offsets(offsets_, factors);
    } else {
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        offsets_[i] = cursor.offset(factors) + i * factors.slab_stride;
      if constexpr (kAccess == Access::kStep) offsets_[1] = cursor.last_offset(factors);
    }
  }

  NE_INLINE void apply(Tile& values, const LeanTermArgs<F>& term) const {
    if (term.scale == nullptr && term.bias == nullptr) return;
    Packet<kBytes> scales[kLoads], biases[kLoads];
    load(scales, term.scale, kOnes<P>), load(biases, term.bias, kNegativeZeros<P>);
    each_element<kSlabs, F::kWidth>([&](int s, int k) {
      values[s][k] = fmaf(values[s][k], value_at(scales, s, k), value_at(biases, s, k));
    });
  }

 private:
  static constexpr int kBytes = sizeof(P) * (kAccess == Access::kVector ? F::kWidth : 1);
  static constexpr int kLoads = kAccess == Access::kSplat    ? kSlabs
                                : kAccess == Access::kStep   ? 2
                                : kAccess == Access::kGather ? F::kWidth
                                                             : 1;

  NE_INLINE void load(Packet<kBytes> (&packets)[kLoads], const char* data, uint32_t neutral) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool is_live = kAccess != Access::kSplat || i == 0 || Cursor<F, kSlabs>::has(live_, i);
      load_packet<kBytes>(packets[i], data + offsets_[i], data != nullptr && is_live, neutral);
    }
  }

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

  const uint32_t live_, left_in_row_;
  uint32_t offsets_[kLoads];
};

template <class F, class S>
class LeanThread {
 public:
  using Args = LeanArgs<F, S::kCapacity>;

  NE_INLINE LeanThread(const Args& args, uint32_t index) : args_(args), cursor_(args.grid, index) {}

  NE_INLINE void run() {
    if constexpr (F::kWidth == 4) {
      fold_terms_of<float>();
    } else {
      args_.out.dtype == DType::kFloat16 ? fold_terms_of<__half>() : fold_terms_of<__nv_bfloat16>();
    }
    if (!kLoneTerm && args_.post_scale != 1)
      each([&](float& result, int, int) { result *= args_.post_scale; });
    visit_activation<float>(args_.activation, [&](auto f) {
      each([&](float& result, int, int) { result = f(result); });
    });
    cursor_.write(args_.out, result_, cursor_.live());
  }

 private:
  using Place = Cursor<F, S::kSlabs>;
  using Tile = float[S::kSlabs][F::kWidth];
  using Term = LeanTermArgs<F>;
  static constexpr bool kLoneTerm = S::kCapacity == 1;

  template <class Body>
  NE_INLINE void each(Body&& body) {
    each_element<S::kSlabs, F::kWidth>([&](int s, int k) { body(result_[s][k], s, k); });
  }

  NE_INLINE void add(const Tile& values, const Term& term) {
    each([&](float& result, int s, int k) {
      result = kLoneTerm ? values[s][k] : fmaf(values[s][k], term.coeff, result);
    });
  }

  template <class T>
  NE_INLINE void fold_terms_of() {
    if (args_.factors.access != Access::kNumber) {
      return args_.factors.dtype == DType::kFloat32 ? sum_affine_terms<T, float>()
                                                    : sum_affine_terms<T, T>();
    }
    const auto fold_with = [&](auto f) {
      each_term<T>([&](Tile& values, const Term&) {
        each([&](float& result, int s, int k) { result = f(result, values[s][k]); });
      });
    };
    if (kLoneTerm || args_.fold == Fold::kSum) {
      return each_term<T>([&](Tile& values, const Term& term) { add(values, term); });
    }
    if (args_.fold == Fold::kProd) return fold_with([](float a, float b) { return a * b; });
    if (args_.fold == Fold::kMax)
      return fold_with([](float a, float b) { return Lanes<float>::max(a, b); });
    fold_with([](float a, float b) { return Lanes<float>::min(a, b); });
  }

  template <class T, class P>
  NE_INLINE void sum_affine_terms() {
    const Access access = args_.factors.access;
    if (access == Access::kSplat) return sum_affine_terms<T, P, Access::kSplat>();
    if (access == Access::kStep) return sum_affine_terms<T, P, Access::kStep>();
    if (access == Access::kGather) return sum_affine_terms<T, P, Access::kGather>();
    sum_affine_terms<T, P, Access::kVector>();
  }

  template <class T, class P, Access kAccess>
  NE_INLINE void sum_affine_terms() {
    const LeanFactors<F, S::kSlabs, P, kAccess> factors(cursor_, args_.factors);
    each_term<T>([&](Tile& values, const Term& term) {
      factors.apply(values, term);
      add(values, term);
    });
  }

  // Calls body(values, term). All of a group's loads are in flight before the first is used.
  template <class T, class Body>
  NE_INLINE void each_term(Body&& body) {
    each([&](float& result, int, int) { result = args_.identity; });
    int first = 0;
#pragma unroll 1
    do {
      const auto has_term = [&](int i) { return i == 0 || first + i < args_.term_count; };
      Packet<16> packets[S::kInFlight][S::kSlabs];
#pragma unroll
      for (int i = 0; i < S::kInFlight; ++i) {
        const Term& term = args_.terms[first + i];
        const uint32_t covered = kLoneTerm ? cursor_.live() : cursor_.mask_of(term.cover);
        const char* address = term.x.data + cursor_.offset(term.x);
#pragma unroll
        for (int s = 0; s < S::kSlabs; ++s) {
          load_packet<16>(packets[i][s], Place::in_slab(address, term.x, s),
                          has_term(i) && Place::has(covered, s), term.blank);
        }
      }
#pragma unroll
      for (int i = 0; i < S::kInFlight && has_term(i); ++i) {
        Tile values;
#pragma unroll
        for (int s = 0; s < S::kSlabs; ++s) unpack<T>(values[s], packets[i][s]);
        body(values, args_.terms[first + i]);
      }
    } while (S::kCapacity > S::kInFlight && (first += S::kInFlight) < args_.term_count);
  }

  const Args& args_;
  const Place cursor_;
  Tile result_;
};

template <class F, class S>
__global__ void __launch_bounds__(tuning::kElementwiseThreads, S::kMinBlocks)
    lean_kernel(const __grid_constant__ LeanArgs<F, S::kCapacity> args) {
  static_assert(S::kCapacity % S::kInFlight == 0);
  const uint32_t index = (blockIdx.x * tuning::kElementwiseThreads + threadIdx.x) * F::kWidth;
  if (index < args.grid.slab_size) LeanThread<F, S>(args, index).run();
}

}  // namespace ne::cuda
